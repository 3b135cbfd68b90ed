"""What the linear family does on the GPU."""

from numbakern.linear.cuda_product import multiply
from numbakern.linear.cuda_tiles import TILE_ROWS, dequantize, move_tiles

__all__ = ["TILE_ROWS", "dequantize", "move_tiles", "multiply"]
