"""The element types that public functions accept."""

import ml_dtypes
import numpy as np

FLOAT32, FLOAT16, FLOAT64 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(np.float64)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INT32, INT64, UINT64 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.uint64)
UINT8, UINT32 = np.dtype(np.uint8), np.dtype(np.uint32)
BOOL = np.dtype(np.bool_)

#: The floats that kernels read and write. A dtype's place here is its code inside a kernel.
KERNEL_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
FLOATS = (*KERNEL_FLOATS, FLOAT64)
INTEGERS = (INT32, INT64)

_COMPUTED_AS = {FLOAT32: FLOAT32, FLOAT16: FLOAT16, BFLOAT16: BFLOAT16, FLOAT64: FLOAT32}


def computed_as(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels see floats of `dtype`."""
    return _COMPUTED_AS[dtype]
