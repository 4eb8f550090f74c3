class KernelError(RuntimeError):
    """A kernel does not compile for this hardware, or gives wrong results on it."""
