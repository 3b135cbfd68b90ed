"""Small caches whose results are easy to work out."""

import numpy as np

import numbakern as nk


def tens(device, row_type="fp32", dim=4, **options):
    """A cache of one table whose rows are filled with 1, 10 and 100."""
    table = nk.EmbeddingTable.from_float(np.float32([[1], [10], [100]]).repeat(dim, 1), row_type)
    return nk.EmbeddingCache([table], device=device.name, **options)


def numbered_table(rows, dim=1):
    """Row r is filled with r."""
    return nk.EmbeddingTable.from_float(np.arange(rows, dtype="f4")[:, None].repeat(dim, 1), "fp32")


def numbered(device, rows, **options):
    return nk.EmbeddingCache([numbered_table(rows)], device=device.name, **options)
