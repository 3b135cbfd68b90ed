"""What the linear family does on the GPU."""

from numbakern.linear.cuda_batch import multiply as multiply_batch
from numbakern.linear.cuda_tiles import TILE_ROWS, dequantize, move_tiles
from numbakern.linear.cuda_vector import multiply as multiply_vector

__all__ = ["TILE_ROWS", "dequantize", "move_tiles", "multiply_batch", "multiply_vector"]
