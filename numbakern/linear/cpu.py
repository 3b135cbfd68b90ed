"""What the linear family does on the CPU."""

from numbakern.linear.cpu_product import multiply
from numbakern.linear.cpu_tiles import TILE_ROWS, dequantize, move_tiles

__all__ = ["TILE_ROWS", "dequantize", "move_tiles", "multiply"]
