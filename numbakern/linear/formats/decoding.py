"""The device functions by which kernels read a unit, made from its format's description."""

import functools
from collections.abc import Callable
from typing import Any

from numbakern.linear import formats
from numbakern.linear.formats import MANTISSA_BITS, Codes, Format, Half, PowerOfTwo, byte_of
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, f32, i64


@nl.device_function
def _no_offset(unit: Any, block: i64) -> f32:
    """Negative zero is what leaves every sum as it is."""
    return f32(-0.0)


@nl.device_function
def _keep_signs(unit: Any, number: i64, word: Lanes) -> Lanes:
    return word


@nl.device_function
def _nothing_to_stage() -> None:
    return None


def _make_read_half(start: int, stride: int, times: float) -> Callable[..., Any]:
    @nl.device_function
    def read(unit: Any, block: i64) -> Lanes:
        at = start + stride * block
        return nl.half_to_float(unit[at >> 2] >> 8 * (at & 2)) * f32(times)

    return read


def _make_read_power(start: int, stride: int) -> Callable[..., Any]:
    @nl.device_function
    def read(unit: Any, block: i64) -> Lanes:
        """As a product, since the two lowest powers are subnormal."""
        at = start + stride * block
        power = byte_of(unit[at >> 2], at) + 126
        lower = nl.word_to_float(power >> 1 << MANTISSA_BITS)
        return lower * nl.word_to_float(power + 1 >> 1 << MANTISSA_BITS)

    return read


def _make_read_float(field: Half | PowerOfTwo | Callable[..., Any]) -> Callable[..., Any]:
    if callable(field):
        return field
    return _make_read_half(*field) if isinstance(field, Half) else _make_read_power(*field)


def _make_read_codes(codes: Codes) -> Callable[..., Any]:
    if not codes.table:
        return codes.quad
    quad, gap, look_up = codes.quad, codes.nibble_gap, nl.nibble_table(codes.table)

    @nl.device_function
    def from_table(unit: Any, number: i64) -> Lanes:
        """These two quads are one word's nibbles, so the compiler just reads that word."""
        nibbles = quad(unit, number & ~gap) | quad(unit, number | gap) << 4
        return look_up(nibbles, (number & gap) * (4 // gap))

    return from_table


class Decoder:
    """Each device function takes the unit, and the number of a quad, a part or a block."""

    def __init__(self, codes: Codes, block_groups: int) -> None:
        #: The codes as bytes from `lowest` to `highest`, before any signs.
        self.codes = _make_read_codes(codes)
        #: ``apply_signs(unit, number, word)`` negates the bytes of codes, or of what they multiply.
        self.apply_signs = codes.signs or _keep_signs
        self.scale = _make_read_float(codes.scale)
        self.offset = _make_read_float(codes.offset) if codes.offset else _no_offset
        code_quad, apply_signs = self.codes, self.apply_signs
        scale, offset = self.scale, self.offset
        part_scale, part_offset, parts = codes.part_scale, codes.part_offset, codes.parts
        block_parts, to_factor = block_groups * parts, codes.part_bits_to_float or nl.to_float

        @nl.device_function
        def part_factor(unit: Any, part: i64) -> Lanes:
            return to_factor(part_scale(unit, part))

        @nl.device_function
        def signed_codes(unit: Any, number: i64) -> Lanes:
            return apply_signs(unit, number, code_quad(unit, number))

        @nl.device_function
        def part_floats(unit: Any, part: i64) -> tuple[Lanes, Lanes]:
            block = part // block_parts
            return (
                scale(unit, block) * part_factor(unit, part),
                offset(unit, block) * nl.to_float(part_offset(unit, part)),
            )

        #: The codes with their signs.
        self.signed_codes = signed_codes
        #: A part's own scale where that is an integer, and else 1.
        self.integer_scale = formats.one if codes.part_bits_to_float else part_scale
        #: A part's own scale, as a float.
        self.part_factor = part_factor
        #: A part's whole scale and offset.
        self.part_floats = part_floats


@functools.cache
def decoder_of(format_: Any) -> Decoder:
    return Decoder(format_.codes, format_.block_groups)


def make_stage_table(format_: Format) -> Callable[[], None]:
    """What a whole thread block of a GPU kernel calls before it decodes this format."""
    return format_.codes.grid.stage if format_.codes and format_.codes.grid else _nothing_to_stage


@functools.cache
def make_read_weights(format_: Any) -> Callable[..., Any]:
    """Make ``weights(unit, number)``, which gives weights ``4 * number`` on, as four floats."""
    if format_.floats:
        return format_.floats
    codes, decoder = format_.codes, decoder_of(format_)
    signed_codes, part_floats = decoder.signed_codes, decoder.part_floats
    sign = codes.sign_bit
    zero, part_quads = sign + codes.centre, formats.GROUP_QUADS // codes.parts

    @nl.device_function
    def weights(unit: Any, number: i64) -> tuple[Lanes, Lanes, Lanes, Lanes]:
        word = signed_codes(unit, number) ^ sign * formats.EACH_BYTE
        scale, offset = part_floats(unit, number // part_quads)
        return (
            nl.fma(scale, nl.to_float(byte_of(word, 0) - zero), offset),
            nl.fma(scale, nl.to_float(byte_of(word, 1) - zero), offset),
            nl.fma(scale, nl.to_float(byte_of(word, 2) - zero), offset),
            nl.fma(scale, nl.to_float(byte_of(word, 3) - zero), offset),
        )

    return weights
