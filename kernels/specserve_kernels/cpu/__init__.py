"""The C++ kernels as a backend."""
