"""Activations as the product kernels read them: a *record* for each 32 inputs of a token.

Records are stored as [token sets, groups, tokens in a set, words], so that a kernel finds a set's
records at constant distances. Inputs and tokens past the end are zero.

A precise record is 32 floats. A rounded one is 32 int8 codes, then their scale, the scale times
their sum and times the sum of the first 16, and their sum. All but the last are float32, since
halves could overflow.
"""

from typing import NamedTuple

from numbakern.linear.format import GROUP
from numbakern.linear.ggml_types import FORMATS, QUANTIZED
from numbakern.runtime.language import Pointer, bits_to_float, f32, helper, i32, i64, u32

SCALE, SCALED_SUM, SCALED_FRONT, SUM = 8, 9, 10, 11
#: A multiple of four, so that every record is aligned for 16-byte loads.
ROUNDED_WORDS = 12
#: One token by itself, or sets that share the work of decoding a weight.
SET_SIZES = (1, 4)
#: The product kernels: (format, whether it rounds, tokens in a set).
PRODUCTS = [
    (format_, rounds, size)
    for rounds, formats in ((True, QUANTIZED), (False, FORMATS))
    for format_ in formats
    for size in SET_SIZES
]


def record_words(rounds: bool) -> int:
    return ROUNDED_WORDS if rounds else GROUP


class Records(NamedTuple):
    words: Pointer[u32]
    tokens: i64
    groups: i64  # in a token, padded to whole units
    set_size: i32
    rounds: i32


@helper
def record_of(records: Records, token: i64, group: i64) -> Pointer[u32]:
    in_set = token & records.set_size - 1
    number = (token - in_set) * records.groups + group * records.set_size + in_set
    return records.words + number * (ROUNDED_WORDS if records.rounds else GROUP)


@helper
def scale_for(peak_bits: i32) -> tuple[f32, f32]:
    """The scale and its inverse, for a group whose largest magnitude has these bits.

    Comparing bits puts a NaN above every number, so that it reaches the scale and the result.
    """
    peak = bits_to_float(peak_bits)
    return peak / f32(127), f32(127) / peak if peak > f32(1e-36) else f32(0)
