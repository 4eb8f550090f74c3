# For runtimes that read AWQ's GEMM layout.
version: 1
method: awq
format: awq
