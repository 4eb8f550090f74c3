"""The backend for NVIDIA GPUs. `device_code` holds its Triton kernels; the modules beside it launch them."""
