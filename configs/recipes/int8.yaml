# Half the size, with almost no loss. Needs no calibration.
version: 1
method: int8
