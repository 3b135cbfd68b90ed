"""Operations on each byte of a word, or of a CPU's vector of words, that formats need."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Lanes, i8, i64, u16, u32

_Bytes, _Shorts = nl.Vec(i8, 4 * nl.LANES), nl.Vec(u16, 2 * nl.LANES)


@nl.device_function
def _as_bytes(word: Lanes) -> Lanes:
    return nl.bitcast(_Bytes, nl.splat(nl.WordVec, word))


@nl.intrinsic
def _as_words(values: Any, model: Any) -> nl.Typed:
    """Undo `_as_bytes`: a `WordVec` if `model` is a vector, and else the first word."""
    is_vector = isinstance(model, nl.Vec)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.bitcast(args[0], nl.WordVec.llvm)
        return words if is_vector else builder.extract_element(words, context.get_constant(u32, 0))

    return (nl.WordVec if is_vector else u32)(values, model), emit


def opaque(builder: Any, value: Any) -> Any:
    """Emit the same value in a register, such that LLVM no longer sees how it was made."""
    register = "v" if isinstance(value.type, ir.VectorType) else "r"
    nothing = ir.InlineAsm(ir.FunctionType(value.type, [value.type]), "", f"={register},0")
    return builder.call(nothing, [value], attrs=("readnone", "nounwind")) if nl.X86 else value


def computed_once(word: Lanes) -> Lanes:
    """The same word. LLVM would otherwise reorder the steps that make it, or repeat them."""
    return word  # in Python, where the quantizer reads a description


type_callable(computed_once)(lambda context: lambda word: word)
lower_builtin(computed_once, types.Any)(lambda context, builder, _, args: opaque(builder, args[0]))


@nl.intrinsic
def _with_signs(values: Any, signs: Any) -> nl.Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if nl.X86 and not nl.VNNI:
            return nl.call_llvm(builder, "llvm.x86.avx2.psign.b", _Bytes.llvm, args)
        is_negative = builder.icmp_signed("<", args[1], _Bytes.llvm(None))
        return builder.select(is_negative, builder.sub(_Bytes.llvm(None), args[0]), args[0])

    return _Bytes(values, signs), emit


def _negate_on_cpu(word: Lanes, signs: Lanes) -> Lanes:
    return _as_words(_with_signs(_as_bytes(word), _as_bytes(signs)), word)


def _negate_on_gpu(word: u32, signs: u32) -> u32:
    chosen = nl.permute(signs, 0, 0xBA98)  # which spreads each byte's top bit
    return u32(word & ~chosen | 0x01010100 - word & chosen)


#: ``negate(word, signs)`` negates each byte whose byte of `signs` is negative. No byte may be zero
#: in `signs` on a CPU, or in `word` on a GPU.
negate = nl.device_function(_negate_on_cpu, _negate_on_gpu)


@nl.device_function
def _high_product(shorts: Lanes, factor: i64) -> Lanes:
    return nl.bitcast(_Bytes, nl.resize(u16, nl.resize(u32, computed_once(shorts)) * factor >> 16))


def _leading_digits_on_cpu(word: Lanes, power: i64) -> Lanes:
    """Each byte is multiplied at the top of 16 bits, from where tripling it carries the digit."""
    shorts = nl.bitcast(_Shorts, _as_bytes(word))
    even = _high_product(shorts * (power << 8), 3)
    odd = _high_product((shorts & 0xFF00) * power, 3 << 8)
    return _as_words(nl.select(nl.lane_indices(_Bytes) & 1 == 0, even, odd), word)


def _leading_digits_on_gpu(word: u32, power: i64) -> u32:
    """Each byte has 16 bits to itself, so that tripling it carries the digit into the upper 8."""
    even, odd = u32((word & 0x00FF00FF) * power), u32(nl.permute(word, 0, 0x4341) * power)
    return nl.permute((even & 0x00FF00FF) * 3, (odd & 0x00FF00FF) * 3, 0x7351)


#: ``leading_digits(word, power)`` multiplies each byte by a power of three, reads its low 8 bits as
#: a fraction, and gives that fraction's first ternary digit.
leading_digits = nl.device_function(_leading_digits_on_cpu, _leading_digits_on_gpu)
