class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or uses something that specserve does not support."""


class QuantizationError(ValueError):
    """A quantization cannot start or go on: the cause is in its output folder, its model or its calibration."""
