"""`specserve doctor`: checks the kernels on this machine for a model's shapes, and times them beside its limits."""
