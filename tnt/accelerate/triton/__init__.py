"""The back end for CUDA: the inner block in Triton. Only `launch.py` and the kernels import Triton."""
