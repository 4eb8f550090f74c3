"""Finds a checkpoint, and reads its tensors in each quantized format."""
