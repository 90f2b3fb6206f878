"""The back end for CPUs: C++ kernels, and oneDNN where it is faster."""
