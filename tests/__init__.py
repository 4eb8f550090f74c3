import os

# `make gpu` sets it. Otherwise a GPU is hidden, and its kernels are interpreted; Triton must hear so before it loads.
ON_GPU = os.environ.get("SPECSERVE_TEST_GPU") == "1"
if not ON_GPU:
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
