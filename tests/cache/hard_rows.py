"""Rows that a half-precision scale and bias fit badly, and what integer types promise of them."""

import itertools

import numpy as np

INTEGER_TYPES = ["int8", "int4", "int2"]


def hard_rows():
    """Constant to wide rows, whose scales go from zero through the subnormal halves, at offsets."""
    rng = np.random.default_rng(0)
    offsets = [0, 1e-9, -3e-6, 0.1, -1, 2, 100, -1000.3, 3003, 50_000]
    deviations = [0, *np.logspace(-10, 3, 27)]
    rows = [
        offset * nudge + deviation * rng.standard_normal(24)
        for offset, deviation in itertools.product(offsets, deviations)
        for nudge in (1, *rng.uniform(0.99, 1.01, 3))
    ]
    return np.array(rows)


def assert_within_half_a_step(table, values, slack=0):
    """The step must also be about as fine as halves allow, or a huge one would pass."""
    values = np.asarray(values, np.float64)
    steps = table.data[:, :2].copy().view(np.float16).astype(np.float64)
    errors = np.abs(table.to_float() - values)
    assert (errors <= steps / 2 + slack).all()
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    span = high - low + np.abs(low) * 2**-10 + 2**-24  # from the half below the row
    finest = span / (2 ** int(table.row_type[3:]) - 1) + np.maximum(-low, high) * 2**-22 + 2**-24
    assert (errors <= 1.01 * finest / 2 + slack).all()
