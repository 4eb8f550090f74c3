# The best 4-bit result: what `specserve quantize` does by default.
version: 1
method: auto
format: compressed-tensors
