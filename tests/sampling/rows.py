"""Rows and settings that the sampling tests share."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from tests.sampling import reference

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]
SEEDS = st.integers(0, 2**64 - 1)
# Around a quad, a group, a tile, a block's warps and a cluster's.
VOCABULARIES = st.sampled_from([1, 2, 3, 5, 31, 33, 200, 1023, 1024, 1027, 2500, 9000])
#: Filters that between them take every route through the sampler.
EVERY_PATH = [
    {},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 900, "top_p": 0.2, "min_p": 0.01, "filter_order": "joint"},
    {"top_k": 3000},
    {"top_k": 1500, "top_p": 0.8},
    {"top_p": 0.3},
    {"top_p": 0.5, "min_p": 0.01},
    {"min_p": 0.2},
]


def random_logits(*shape):
    return 2 * np.random.default_rng(0).standard_normal(shape, np.float32)


SHAPED = {
    "normal": lambda row: row,
    "constant": lambda row: 0 * row,
    "ascending": np.sort,
    "descending": lambda row: -np.sort(row),
    "few values": np.round,
    "offset": lambda row: row - 5000,
    "one above the rest": lambda row: 1.0 * (row == row.max()),
}


def shaped(kind, vocabulary):
    return SHAPED[kind](random_logits(vocabulary)).astype(np.float32)


def special_rows(vocabulary):
    """Rows of nothing but a special value, and rows with many or few of it."""
    row, rows = random_logits(vocabulary), []
    for value in (np.nan, np.inf, -np.inf, 0, 1e-42, 3e38, -3e38):
        rows += [np.where(row < bar, value, row) for bar in (np.inf, 7, 0, -7)]
    return np.float32(rows)


@st.composite
def logit_rows(draw):
    rng, size = np.random.default_rng(draw(SEEDS)), draw(VOCABULARIES)
    row = rng.standard_normal(size) * draw(st.sampled_from([0, 0.3, 1, 5]))
    row += draw(st.sampled_from([0, -40, 1000]))
    if draw(st.booleans()):  # many ties
        row = row.round()
    if draw(st.booleans()):
        row.sort()
    row[1:][rng.random(size - 1) < draw(st.sampled_from([0, 0.5, 0.99]))] = -np.inf
    return row


def is_near_a_cut(row, settings):
    """Rounding may move a top-p or min-p cut by a token, and then either answer is right."""

    def support(factor):
        moved = {name: settings[name] * factor for name in ("top_p", "min_p") if name in settings}
        return np.count_nonzero(reference.distribution(row, **settings | moved))

    return support(1 - 1e-5) != support(1 + 1e-5)
