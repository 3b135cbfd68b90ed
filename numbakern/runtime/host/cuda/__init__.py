"""Calls that run on a GPU. Only this folder imports the CUDA driver and CuPy."""
