"""Activations as the product kernels read them: a *record* for each 32 inputs of a token.

Records are stored as [token sets, groups, tokens in a set, words], so that a kernel finds a set's
records at constant distances. Inputs and tokens past the end are zero.

A precise record is 32 floats. A rounded one is 32 int8 codes, their scale, and a sum for each part.
For weights with a centre, that is the integer at which the part's dot product starts. For others,
it is the scale times the sum of the part's codes. Floats are float32, since halves could overflow.
For many tokens on a GPU, a record is 32 halves, divided by a power of two that is the token's own.
Their quads are ordered so that the two which one lane multiplies are neighbours.
"""

from typing import NamedTuple

from numbakern.linear.format import GROUP, Format
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, f32, i32, i64, u32

SCALE, SUMS = 8, 9
#: A multiple of four, so that every record is aligned for 16-byte loads.
ROUNDED_WORDS = 12
HALF_WORDS = GROUP // 2


def record_words(rounds: bool) -> int:
    return ROUNDED_WORDS if rounds else GROUP


class Recipe(NamedTuple):
    """What a product kernel expects of its records."""

    set_size: i32  # a power of two
    parts: i32  # 0 for precise records
    centre: i32


class Records(NamedTuple):
    words: Pointer[u32]
    tokens: i64
    groups: i64  # in a token, padded to whole units
    recipe: Recipe


def recipe_for(format_: Format, rounds: bool, set_size: int, centre: int = 0) -> Recipe:
    return Recipe(set_size, format_.codes.parts if format_.codes and rounds else 0, centre)


def record_bytes(tokens: int, groups: int, recipe: Recipe) -> int:
    padded = nl.ceil_div(tokens, recipe.set_size) * recipe.set_size
    return 4 * padded * groups * record_words(recipe.parts > 0)


@nl.device_function
def record_of(records: Records, token: i64, group: i64) -> Pointer[u32]:
    set_size = records.recipe.set_size
    in_set = token & set_size - 1
    number = (token - in_set) * records.groups + group * set_size + in_set
    return records.words + number * (ROUNDED_WORDS if records.recipe.parts else GROUP)


@nl.device_function
def scale_for(peak_bits: i32) -> tuple[f32, f32]:
    """The scale and its inverse, for a group whose largest magnitude has these bits.

    Comparing bits puts a NaN above every number, so that it reaches the scale and the result.
    """
    peak = nl.bits_to_float(peak_bits)
    return peak / f32(127), f32(127) / peak if peak > f32(1e-36) else f32(0)
