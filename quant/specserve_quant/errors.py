class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or uses something that specserve does not support."""
