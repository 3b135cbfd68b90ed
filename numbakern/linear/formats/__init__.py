"""How a weight format is described. Decoders and the quantizer work the rest out from this.

| Word | Meaning |
|---|---|
| code | A weight or activation as a small integer |
| quad | Four neighbouring weights, whose codes fill a 32-bit word |
| group | 32 neighbouring weights, or the 32 activations that they meet |
| part | ggml's sub-block: a group, or half of one, with its own small scale |
| block | ggml's block: 32 to 256 weights under one float scale |
| unit | What a kernel decodes at a time: a large block, two small ones, or 32 plain floats |

A format's functions get `unit`, where ``unit[i]`` is its i-th 32-bit word. That is one row's word
on the GPU, and a vector of several rows' words on the CPU, so one description serves both.

A unit holds the bytes of ggml's blocks in their order, with two exceptions. A block may open with
`lead` bytes that would misalign its codes; those move to the end of the unit. And words that are
`Packed` are transposed, so that a quad's fields are a shift and a mask away.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i32, i64

QUAD, GROUP, MOST_UNIT_WEIGHTS = 4, 32, 256
GROUP_QUADS = GROUP // QUAD
WORD_BYTES = 4
#: A byte times this fills a word with copies of it.
EACH_BYTE = 0x01010101
#: Of a float32's bits.
MAGNITUDE_MASK, EXPONENT_MASK, MANTISSA_BITS = 0x7FFFFFFF, 0x7F800000, 23
#: Blocks up to this size are two to a unit.
_MOST_PAIRED_BYTES = 34


@nl.device_function
def byte_of(word: Lanes, number: i64) -> Lanes:
    """Byte ``number % 4`` of a word."""
    return word >> 8 * (number & 3) & 0xFF


@nl.device_function
def one(unit: Any, part: i64) -> i32:
    return i32(1)


class Half(NamedTuple):
    """A block's float: `times` the half at byte ``start + stride * block`` of the unit."""

    start: int
    stride: int = 0
    times: float = 1


class PowerOfTwo(NamedTuple):
    """A block's float: two to the power of the byte at ``start + stride * block``, less 128."""

    start: int
    stride: int = 0


class Packed(NamedTuple):
    """The words of a unit in which ggml packs fields of `bits` bits, one for each weight in turn.

    In tiles, weight i's lies in byte ``i % 4`` of the same word: for two bits, in the order of the
    quads, and for one bit, at `packed_bit`.
    """

    bits: i32
    start: i32
    stop: i32


NOTHING_PACKED = Packed(0, 0, 0)


@nl.device_function
def packed_bit(number: i64) -> i64:
    return 4 * (number & 1) + (number >> 1 & 3)


class Codes(NamedTuple):
    """Weights of the form ``scale * part_scale * (code - centre) + offset * part_offset``.

    Blocks, parts and quads are numbered from the start of the unit.
    """

    #: ``quad(unit, number)`` is a word with the codes of weights ``4 * number`` on, a byte each.
    quad: Callable[..., Any]
    lowest: int
    highest: int
    #: Or ``scale(unit, block)``, which gives the float.
    scale: Half | PowerOfTwo | Callable[..., Any]
    #: A format has an offset or a centre, and not both.
    offset: Half | None = None
    #: ``part_scale(unit, part)`` and ``part_offset(unit, part)`` are integers that fit a byte.
    part_scale: Callable[..., Any] = one
    part_offset: Callable[..., Any] = one
    #: Where a part's scale is the bits of a small float, this gives that float.
    part_bits_to_float: Callable[..., Any] | None = None
    #: Parts in a group: 1 or 2.
    parts: int = 1
    centre: int = 0
    #: With 16 codes here, each byte of `quad` picks one of them.
    table: Sequence[int] = ()
    #: With a table, the distance from a quad in a word's low nibbles to the one in its high ones.
    nibble_gap: int = 4
    #: The table of whole quads that `quad` reads, if any. A GPU keeps it in shared memory.
    grid: Any = None
    #: With a grid, ``signs(unit, number, word)`` negates the bytes where the quad is negative.
    signs: Callable[..., Any] | None = None

    @property
    def sign_bit(self) -> int:
        """Flipping it in a signed code gives an unsigned one, which is that much higher."""
        return 0x80 if self.lowest < 0 or self.signs else 0


@dataclass(eq=False)
class Format:
    name: str
    ggml_id: int
    block_weights: int
    block_bytes: int
    lead: int = 0
    #: A quantized format has `codes`.
    codes: Codes | None = None
    #: A plain one has ``floats(unit, number)``, which gives weights ``4 * number`` on.
    floats: Callable[..., Any] | None = None
    packed: Packed = NOTHING_PACKED

    def __post_init__(self) -> None:
        is_small = self.block_bytes <= _MOST_PAIRED_BYTES
        self.unit_blocks = GROUP if self.floats else 2 if is_small else 1
        self.unit_weights = self.unit_blocks * self.block_weights
        self.unit_groups = self.unit_weights // GROUP
        self.block_groups = self.block_weights // GROUP
        self.unit_bytes = self.unit_blocks * self.block_bytes
        self.unit_words = nl.ceil_div(self.unit_bytes, WORD_BYTES)

    def __str__(self) -> str:
        return self.name

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_weights * self.block_bytes
