"""The CPU's backend: what `api` and `matrix` launch there."""

from numbakern.linear.gemm.cpu import gemm
from numbakern.linear.gemv.cpu import gemv
from numbakern.linear.repack.cpu import TILE_ROWS, dequantize, repack

__all__ = ["TILE_ROWS", "dequantize", "gemm", "gemv", "repack"]
