"""PTX instructions, and what warps, blocks and clusters do together."""
