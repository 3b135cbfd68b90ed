"""Encode: floats, or torch's prepacked rows, as a table's rows.

Each function fills `out`, uint8 ``[rows, stride]``, padding included. It gives the first row that
the type cannot hold, or None.
"""

from __future__ import annotations

import numpy as np

from numbakern.cache import row_types
from numbakern.cache.encode.cpu import encode_integers
from numbakern.cache.row_types import HEADER_BYTES, IEEE_DTYPES, TRAILER_BYTES

#: Of "fp8": the bits of its mantissa, the exponent of its smallest normal value, its largest code.
_FP8_DIGITS, _FP8_LOWEST_EXPONENT, _FP8_LARGEST = 3, -6, 0x7F


def encode(values: np.ndarray, row_type: str, out: np.ndarray) -> int | None:
    """`values` are floats of any dtype."""
    if row_type in row_types.SCALE_AND_BIAS_BYTES:
        return encode_integers(values, row_type, out)
    with np.errstate(all="ignore"):
        if row_type == "fp8":
            return _fill(out, *_to_fp8(values.astype(np.float64)))
        stored = values.astype(IEEE_DTYPES[row_type], order="C")
        return _fill(out, stored.view(np.uint8), np.isfinite(values) & ~np.isfinite(stored))


def from_torch(packed: np.ndarray, row_type: str, out: np.ndarray) -> int | None:
    if row_type == "int8":
        # These codes suit a float32 scale and bias. The nearest halves may be steps away.
        values = row_types.decode(packed, "int8_f32", packed.shape[1] - TRAILER_BYTES)
        return encode(values, row_type, out)
    codes, header = np.hsplit(packed, [-HEADER_BYTES])
    return _fill(out, np.hstack([header, codes]), ~np.isfinite(header.copy().view("<f2")))


def _to_fp8(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest codes, and which values have none."""
    magnitudes = np.abs(values)
    exponents = np.frexp(np.maximum(magnitudes, 2.0**_FP8_LOWEST_EXPONENT))[1] - 1
    # The leading 1, and any carry from rounding, add to the exponent's field.
    codes = np.rint(np.ldexp(magnitudes, _FP8_DIGITS - exponents))
    codes += exponents - _FP8_LOWEST_EXPONENT << _FP8_DIGITS
    signs = np.signbit(values).view(np.uint8) << 7
    return codes.astype(np.uint8) | signs, ~(codes <= _FP8_LARGEST)


def _fill(out: np.ndarray, rows: np.ndarray, failures: np.ndarray) -> int | None:
    out[:, : rows.shape[1]], out[:, rows.shape[1] :] = rows, 0
    return int(failures.any(axis=1).argmax()) if failures.any() else None
