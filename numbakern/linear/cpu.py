"""What the linear family does on the CPU."""

from numbakern.linear.cpu_batch import multiply as multiply_batch
from numbakern.linear.cpu_tiles import TILE_ROWS, dequantize, move_tiles
from numbakern.linear.cpu_vector import multiply as multiply_vector

__all__ = ["TILE_ROWS", "dequantize", "move_tiles", "multiply_batch", "multiply_vector"]
