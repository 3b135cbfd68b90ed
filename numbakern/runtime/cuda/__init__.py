"""The CUDA back end, and the only place that imports CuPy, the driver or numba-cuda."""
