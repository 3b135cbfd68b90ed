"""The GPU's backend: what `api` and `matrix` launch there."""

from numbakern.linear.gemm.cuda import gemm
from numbakern.linear.gemv.cuda import gemv
from numbakern.linear.repack.cuda import TILE_ROWS, dequantize, repack

__all__ = ["TILE_ROWS", "dequantize", "gemm", "gemv", "repack"]
