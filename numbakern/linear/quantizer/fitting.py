"""Choosing a block's scales and codes for the least squared error. Each lane has its own block.

Each term of that error is multiplied by its input's importance, which all lanes share.

A *level* is what a code stands for before it is scaled. Each part is first fitted with a float
scale and offset. The block's halves are then set so that its largest part fits, and each part takes
the best of the integers near its floats. A block that this leaves no better than zeros is zeros.
"""

from typing import Any, NamedTuple

from numbakern.linear.formats import MAGNITUDE_MASK, MANTISSA_BITS, e4m3
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, Pointer, f32, i32, i64

#: A part's extreme weight is tried at this many levels.
TRIES = 19
#: A part's E4M3 scale is tried at these steps from the one that just holds its extreme weight.
_FEWEST_STEPS, _MOST_STEPS = -4, 7
_LARGEST_E4M3, _INFINITY = 0x7E, float("inf")
MOST_PARTS = 16
#: Below this many times the smallest half, rounding down would clip the largest part by over 3%.
_COARSE_HALVES = 16
#: A fit must leave less than this share of the error of zeros. The rest covers the sums' rounding.
_WORTH_KEEPING = 0.999
_for_each_part = nl.local_array(nl.FloatVec, MOST_PARTS)


class Range(NamedTuple):
    lowest: f32
    highest: f32


class Scheme(NamedTuple):
    """What a format can store."""

    levels: Range
    #: With `table_size` above 0, the levels in order, each followed by its code.
    table: Pointer[f32]
    table_size: i32
    #: The level at which a part's extreme weight is first tried, and the step to the next try.
    first_try: f32
    stride: f32
    part_weights: i32
    block_parts: i32
    part_scales: Range
    part_offsets: Range
    offset_sign: f32  # 0 without an offset
    has_power_scale: i32
    has_float_parts: i32


class Weights(NamedTuple):
    """A block or a part: a vector of several rows for each input, and that input's importance."""

    values: Pointer[Any]
    importance: Pointer[f32]


class Fields(NamedTuple):
    """Where a block's fields go. `packing` describes them."""

    codes: Pointer[Any]
    part_scales: Pointer[Any]
    part_offsets: Pointer[Any]
    scale: Pointer[Any]
    offset: Pointer[Any]


@nl.device_function
def _every(value: f32) -> Lanes:
    return nl.splat(nl.FloatVec, value)


@nl.device_function
def _magnitude(value: Lanes) -> Lanes:
    return nl.bitcast(nl.FloatVec, nl.bitcast(nl.IntVec, value) & MAGNITUDE_MASK)


@nl.device_function
def _ratio(top: Lanes, bottom: Lanes) -> Lanes:
    return nl.select(_magnitude(bottom) > f32(1e-37), top / bottom, 0)


@nl.device_function
def _nearest_integer(value: Lanes, within: Range) -> Lanes:
    clamped = nl.at_most(nl.at_least(value, within.lowest), within.highest)
    return clamped + f32(nl.ROUNDING_BIAS) - f32(nl.ROUNDING_BIAS)


@nl.device_function
def _nearest_entry(value: Lanes, scheme: Scheme, column: i64) -> Lanes:
    table, found = scheme.table, _every(scheme.table[column])
    for at in nl.span(2, 2 * scheme.table_size, 2):
        is_above = value > (table[at - 2] + table[at]) * f32(0.5)
        found = nl.select(is_above, _every(table[at + column]), found)
    return found


@nl.device_function
def _nearest_level(value: Lanes, scheme: Scheme) -> Lanes:
    if scheme.table_size:
        return _nearest_entry(value, scheme, 0)
    return _nearest_integer(value, scheme.levels)


@nl.device_function
def _signed_amax(values: Pointer[Any], count: i32) -> Lanes:
    """The value of the largest magnitude, with its sign."""
    amax = _every(0)
    for i in nl.span(0, count, 1):
        amax = nl.select(_magnitude(values[i]) > _magnitude(amax), values[i], amax)
    return amax


@nl.device_function
def _far_end(ends: Range) -> f32:
    return ends.lowest if -ends.lowest > ends.highest else ends.highest


@nl.device_function
def _part_of(weights: Weights, part: i32, scheme: Scheme) -> Weights:
    first = part * scheme.part_weights
    return Weights(weights.values + first, weights.importance + first)


@nl.device_function
def _refit(weights: Weights, scale: Lanes, offset: Lanes, scheme: Scheme) -> tuple[Lanes, Lanes]:
    """The best scale and offset for the levels that these ones choose."""
    inverse, count = _ratio(_every(1), scale), f32(0)
    levels = squares = products = total = _every(0)
    for i in nl.span(0, scheme.part_weights, 1):
        value, importance = weights.values[i], weights.importance[i]
        level = _nearest_level((value - offset) * inverse, scheme)
        weighed = level * importance
        squares, products = nl.fma(weighed, level, squares), nl.fma(weighed, value, products)
        if scheme.offset_sign:
            count += importance
            levels, total = levels + weighed, nl.fma(value, importance, total)
    through_zero = _ratio(products, squares)
    if not scheme.offset_sign:
        return through_zero, offset
    scale = _ratio(count * products - total * levels, count * squares - levels * levels)
    offset = (total - scale * levels) / count
    if scheme.block_parts == 1:
        return scale, offset
    # The parts' offsets share a sign.
    return nl.select(offset > 0, through_zero, scale), nl.at_most(offset, f32(0))


@nl.device_function
def _error(weights: Weights, scale: Lanes, offset: Lanes, scheme: Scheme) -> Lanes:
    inverse, error = _ratio(_every(1), scale), _every(0)
    for i in nl.span(0, scheme.part_weights, 1):
        shifted = weights.values[i] - offset
        miss = shifted - scale * _nearest_level(shifted * inverse, scheme)
        error = nl.fma(miss * weights.importance[i], miss, error)
    return error


@nl.device_function
def _fit_part(weights: Weights, scheme: Scheme) -> tuple[Lanes, Lanes]:
    values = weights.values
    reach, start = _signed_amax(values, scheme.part_weights), _every(0)
    if scheme.offset_sign:
        start, top = values[0] if scheme.block_parts == 1 else start, values[0]
        for i in nl.span(0, scheme.part_weights, 1):
            start, top = nl.at_most(values[i], start), nl.at_least(values[i], top)
        reach = top - start
    best_scale, best_offset = reach / _far_end(scheme.levels), start
    least = _error(weights, best_scale, best_offset, scheme)
    for attempt in nl.span(0, TRIES + 2, 1):
        guess = reach / (scheme.first_try + f32(attempt) * scheme.stride)
        if attempt == TRIES and not scheme.offset_sign:  # the levels' other end
            guess = reach / -_far_end(scheme.levels)
        elif attempt >= TRIES:  # the best so far, once more
            guess, start = best_scale, best_offset
        scale, offset = _refit(weights, guess, start, scheme)
        error = _error(weights, scale, offset, scheme)
        best_scale = nl.select(least > error, scale, best_scale)
        best_offset = nl.select(least > error, offset, best_offset)
        least = nl.at_most(error, least)
    return best_scale, best_offset


@nl.device_function
def _block_half(
    of_parts: Pointer[Any], ends: Range, sign: f32, round_up_below: i32, scheme: Scheme
) -> tuple[Lanes, Lanes]:
    """A half's bits, and `sign` times its value.

    It is the nearest half, but rounds away from zero below `round_up_below` times the smallest.
    """
    wanted = _signed_amax(of_parts, scheme.block_parts) / _far_end(ends) * sign
    bits = nl.float_to_half(wanted)
    outward = nl.select(_magnitude(wanted) > _magnitude(nl.half_to_float(bits)), bits + 1, bits)
    bits = nl.select(bits & 0x7FFF > round_up_below - 1, bits, outward)
    return bits, nl.half_to_float(bits) * sign


@nl.device_function
def _block_power(weights: Weights, scheme: Scheme) -> tuple[Lanes, Lanes]:
    """The largest magnitude lands between levels 8 and 16, as the MX specification has it."""
    amax = _magnitude(_signed_amax(weights.values, scheme.part_weights))
    exponent = nl.bitcast(nl.IntVec, amax) >> MANTISSA_BITS
    byte = nl.select(exponent > 4, exponent - 2, 2)
    return byte, nl.word_to_float(byte - 1 << MANTISSA_BITS)


@nl.device_function
def _choose_integers(
    weights: Weights, wanted: Any, of_block: Any, scheme: Scheme
) -> tuple[Lanes, Lanes, Lanes]:
    """A part's integer scale and offset, and its squared error with them.

    `wanted` is the part's fitted scale and offset, and `of_block` the block's.
    """
    near_scale, near_offset = _ratio(wanted[0], of_block[0]), _ratio(wanted[1], of_block[1])
    best_scale = _nearest_integer(near_scale, scheme.part_scales)
    best_offset = _nearest_integer(near_offset, scheme.part_offsets)
    least = _error(weights, best_scale * of_block[0], best_offset * of_block[1], scheme)
    neighbours = 0 if scheme.block_parts == 1 else 3 * 3 if scheme.offset_sign else 3
    for attempt in nl.span(0, neighbours, 1):
        scale = _nearest_integer(near_scale + f32(attempt % 3 - 1), scheme.part_scales)
        offset = _nearest_integer(near_offset + f32(attempt // 3 - 1), scheme.part_offsets)
        error = _error(weights, scale * of_block[0], offset * of_block[1], scheme)
        best_scale = nl.select(least > error, scale, best_scale)
        best_offset = nl.select(least > error, offset, best_offset)
        least = nl.at_most(error, least)
    return best_scale, best_offset, least


@nl.device_function
def _write_codes(
    weights: Weights, scale: Lanes, offset: Lanes, scheme: Scheme, codes: Pointer[Any]
) -> None:
    inverse = _ratio(_every(1), scale)
    for i in nl.span(0, scheme.part_weights, 1):
        value = (weights.values[i] - offset) * inverse
        if scheme.table_size:
            codes[i] = nl.truncate(_nearest_entry(value, scheme, 1))
        else:
            codes[i] = nl.truncate(_nearest_integer(value, scheme.levels) - scheme.levels.lowest)


@nl.device_function
def _clear_if_useless(weights: Weights, error: Lanes, scheme: Scheme, fields: Fields) -> None:
    """With an offset, or no level at zero, even the smallest halves can overshoot tiny weights."""
    squares = _every(0)
    for i in nl.span(0, scheme.block_parts * scheme.part_weights, 1):
        squares = nl.fma(weights.values[i] * weights.importance[i], weights.values[i], squares)
    is_useful = squares * f32(_WORTH_KEEPING) > error
    fields.scale[0] = nl.select(is_useful, fields.scale[0], 0)
    fields.offset[0] = nl.select(is_useful, fields.offset[0], 0)


@nl.device_function
def _fit_float_parts(weights: Weights, scheme: Scheme, fields: Fields) -> Lanes:
    """NVFP4's. Its levels are not evenly spaced, so a scale up to twice the least may be best."""
    size, zero = _every(0), _every(0)
    for part in nl.span(0, scheme.block_parts, 1):
        own = _part_of(weights, part, scheme)
        wanted = _magnitude(_signed_amax(own.values, scheme.part_weights)) / scheme.levels.highest
        nearest = nl.float_to_half(wanted / f32(e4m3.NVFP4_SCALE)) + 64 >> e4m3.HALF_SHIFT
        size = nl.select(nearest > _LARGEST_E4M3, _every(_INFINITY), size)
        best, least = nl.splat(nl.IntVec, 0), _error(own, zero, zero, scheme)
        for step in nl.span(_FEWEST_STEPS, _MOST_STEPS + 1, 1):
            bits = nearest + step
            bits = nl.select(bits > 0, nl.select(bits <= _LARGEST_E4M3, bits, _LARGEST_E4M3), 1)
            error = _error(own, _float_part_scale(bits), zero, scheme)
            best, least = nl.select(least > error, bits, best), nl.at_most(error, least)
        fields.part_scales[part], codes = best, fields.codes + part * scheme.part_weights
        _write_codes(own, _float_part_scale(best), zero, scheme, codes)
    return size


@nl.device_function
def _float_part_scale(bits: Lanes) -> Lanes:
    return e4m3.part_bits_to_float(bits) * f32(e4m3.NVFP4_SCALE)


@nl.device_function
def fit_block(weights: Weights, scheme: Scheme, fields: Fields) -> Lanes:
    """Gives the sum of the block's floats' magnitudes, which is infinite if a half overflows."""
    if scheme.has_float_parts:
        return _fit_float_parts(weights, scheme, fields)
    scales, offsets, count = _for_each_part(), _for_each_part(), scheme.part_weights
    # Parts' integers make up for halves that are too large. A lone part only needs a scale above 0.
    coarse = i32(_COARSE_HALVES if scheme.block_parts > 1 else 0)
    if scheme.has_power_scale:
        fields.scale[0], scale = _block_power(weights, scheme)
        scales[0], offsets[0] = scale, _every(0)
    else:
        for part in nl.span(0, scheme.block_parts, 1):
            scales[part], offsets[part] = _fit_part(_part_of(weights, part, scheme), scheme)
        fields.scale[0], scale = _block_half(
            scales, scheme.part_scales, f32(1), i32(max(coarse, 1)), scheme
        )
    fields.offset[0], offset = _block_half(
        offsets, scheme.part_offsets, scheme.offset_sign, coarse, scheme
    )
    error = _every(0)
    for part in nl.span(0, scheme.block_parts, 1):
        own, wanted = _part_of(weights, part, scheme), (scales[part], offsets[part])
        part_scale, part_offset, part_error = _choose_integers(own, wanted, (scale, offset), scheme)
        error = error + part_error
        fields.part_scales[part] = nl.truncate(part_scale - scheme.part_scales.lowest)
        fields.part_offsets[part] = nl.truncate(part_offset - scheme.part_offsets.lowest)
        codes = fields.codes + part * count
        _write_codes(own, part_scale * scale, part_offset * offset, scheme, codes)
    if not scheme.has_power_scale:  # whose nearest level is never farther than its zero
        _clear_if_useless(weights, error, scheme, fields)
    return _magnitude(scale) + _magnitude(offset)
