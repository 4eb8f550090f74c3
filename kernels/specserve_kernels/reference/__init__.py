"""Every op in plain torch and Python: slow, obvious, and the measure of the other backends."""
