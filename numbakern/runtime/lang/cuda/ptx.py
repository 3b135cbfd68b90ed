"""Single PTX instructions as functions. Defining them imports nothing of CUDA."""

from __future__ import annotations

import itertools
from typing import Any

from llvmlite import ir
from numba import types

from numbakern.runtime.lang import core
from numbakern.runtime.lang.core import (
    Pointer,
    PointerType,
    Typed,
    address_of,
    call_llvm,
    device_function,
    f32,
    i32,
    i64,
    intrinsic,
    intrinsic_of_arity,
    u8,
    u32,
)
from numbakern.runtime.lang.operands import float_to_bfloat16
from numbakern.runtime.numba_compat import cgutils

WARP = 32
_REGISTERS = {i32: "r", u32: "r", i64: "l", f32: "f"}
_SHARED_SPACE, _CONSTANT_SPACE = 3, 4
_shared_names = (f"numbakern_shared_{number}" for number in itertools.count())


def inline_ptx(text: str, result: Any, *operands: Any, ordered: bool = False) -> Any:
    """The typing function of an instruction. An `ordered` one stays put among memory accesses."""
    results = (
        [] if result is None else list(result) if isinstance(result, types.BaseTuple) else [result]
    )
    constraints = [f"={_REGISTERS[r]}" for r in results] + [_REGISTERS[o] for o in operands]
    constraints += ["~{memory}"] * ordered

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        outputs = [context.get_value_type(r) for r in results]
        returned = (
            ir.LiteralStructType(outputs) if len(outputs) > 1 else (*outputs, ir.VoidType())[0]
        )
        kind = ir.FunctionType(returned, [arg.type for arg in args])
        attributes = ("convergent",) if ordered else ()
        value = builder.call(
            ir.InlineAsm(kind, text, ",".join(constraints), ordered), args, attrs=attributes
        )
        if len(outputs) > 1:
            return context.make_tuple(
                builder, result, cgutils.unpack_tuple(builder, value, len(outputs))
            )
        return value if outputs else context.get_dummy_value()

    return lambda *kinds: ((result or types.none)(*operands), emit)


def instruction(text: str, result: Any, *operands: Any, ordered: bool = False) -> Any:
    """Make a function of inline PTX. Its arguments are converted to the types `operands`."""
    return intrinsic_of_arity(len(operands), inline_ptx(text, result, *operands, ordered=ordered))


def _special_register(name: str) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, f"llvm.nvvm.read.ptx.sreg.{name}", ir.IntType(32))

    return intrinsic(lambda: (i32(), emit))


thread_index, block_size = _special_register("tid.x"), _special_register("ntid.x")
block_index, block_count = _special_register("ctaid.x"), _special_register("nctaid.x")


def _target_is_at_least(capability: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text = cgutils.make_bytearray(b"__CUDA_ARCH\0")
        name = builder.module.get_unique_name("numbakern_arch")
        query = cgutils.add_global_variable(builder.module, text.type, name, _CONSTANT_SPACE)
        query.initializer, query.global_constant, query.linkage = text, True, "private"
        generic = builder.addrspacecast(query, text.type.as_pointer())
        start = cgutils.gep_inbounds(builder, generic, 0, 0)
        architecture = call_llvm(builder, "__nvvm_reflect", ir.IntType(32), [start])
        return builder.icmp_signed(">=", architecture, architecture.type(capability))

    return intrinsic(lambda: (types.boolean(), emit))


#: Whether the target has capability 8.0 or more, or 9.0. The compiler drops the other branch.
is_ampere, is_hopper = _target_is_at_least(800), _target_is_at_least(900)


def shared_array(dtype: Any, count: int) -> Any:
    """Make a function that gives the block's `count` uninitialized values in shared memory.

    Every call of that function, from any device function, gives the same memory.
    """
    return _shared_memory(dtype, count, "linkonce_odr", 16)


def _shared_memory(dtype: Any, count: int, linkage: str, alignment: int) -> Any:
    name = next(_shared_names)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.ArrayType(context.get_value_type(dtype), count)
        variable = builder.module.globals.get(name)
        if variable is None:
            variable = ir.GlobalVariable(builder.module, kind, name, _SHARED_SPACE)
            variable.initializer = kind(ir.Undefined) if count else None
            variable.linkage, variable.align = linkage, alignment
        return cgutils.gep_inbounds(
            builder, builder.addrspacecast(variable, kind.as_pointer()), 0, 0
        )

    return intrinsic(lambda: (PointerType(dtype)(), emit))


#: The words of shared memory whose number a launch chooses, aligned as `wgmma` needs.
dynamic_shared = _shared_memory(u32, 0, "external", 1024)


@intrinsic
def shared_address(pointer: Any) -> Typed:
    """The 32-bit address by which instructions name a spot in the block's shared memory."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        in_shared = builder.addrspacecast(args[0], args[0].type.pointee.as_pointer(_SHARED_SPACE))
        return builder.ptrtoint(in_shared, ir.IntType(32))

    return i32(pointer), emit


def _vector_access(words: int) -> tuple[Any, Any]:
    """Ordinary loads and stores, which the compiler can schedule, of several aligned words."""
    vector, result = ir.VectorType(ir.IntType(32), words), types.UniTuple(u32, words)

    def emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = builder.load(builder.bitcast(args[0], vector.as_pointer()), align=4 * words)
        lanes = [builder.extract_element(value, ir.IntType(32)(i)) for i in range(words)]
        return context.make_tuple(builder, result, lanes)

    def emit_store(context: Any, builder: Any, signature: Any, args: Any) -> None:
        value = vector(ir.Undefined)
        for i, word in enumerate(cgutils.unpack_tuple(builder, args[1])):
            value = builder.insert_element(value, word, ir.IntType(32)(i))
        builder.store(value, builder.bitcast(args[0], vector.as_pointer()), align=4 * words)

    return (
        intrinsic(lambda pointer: (result(pointer), emit_load)),
        intrinsic(lambda pointer, value: (types.none(pointer, result), emit_store)),
    )


load_2_words, _ = _vector_access(2)
load_4_words, store_4_words = _vector_access(4)

#: By width in bits, these read a number at an address in global memory. Through a cast pointer, the
#: compiler would have to allow for shared memory too.
global_loads = {
    bits: instruction(f"ld.global.u{bits} $0, [$1];", u32, i64, ordered=True)
    for bits in (8, 16, 32)
}
#: These read four words at an address. The second leaves the L1 cache to data that is used again.
global_4_words, stream_4_words = (
    instruction(
        f"ld.global{hint}.v4.u32 {{$0, $1, $2, $3}}, [$4];",
        types.UniTuple(u32, 4),
        i64,
        ordered=True,
    )
    for hint in ("", ".L1::no_allocate")
)
_evict_first_2_words, _evict_first_4_words = (
    instruction(text, types.UniTuple(u32, words), i64, ordered=True)
    for words, text in (
        (2, "ld.global.cs.v2.u32 {$0, $1}, [$2];"),
        (4, "ld.global.cs.v4.u32 {$0, $1, $2, $3}, [$4];"),
    )
)
#: `load_2_words` and `load_4_words` from global memory, after which the caches drop them first.
last_load_2_words = device_function(lambda source: _evict_first_2_words(address_of(source)))
last_load_4_words = device_function(lambda source: _evict_first_4_words(address_of(source)))
#: These write words at an address, and leave the L2 cache to data that is used again.
stream_out_2_words = instruction(
    "st.global.cs.v2.u32 [$0], {$1, $2};", None, i64, u32, u32, ordered=True
)
stream_out_4_words = instruction(
    "st.global.cs.v4.u32 [$0], {$1, $2, $3, $4};", None, i64, *[u32] * 4, ordered=True
)


def _store_if(kind: str, words: int) -> Any:
    values = ", ".join(f"${1 + number}" for number in range(words))
    store = f"st.global.{kind} [$0], {{{values}}};"
    text = f"{{.reg .pred p; setp.ne.u32 p, ${1 + words}, 0; @p {store}}}"
    return instruction(text, None, i64, *[u32] * words, i32, ordered=True)


#: ``store_word_if(address, word, condition)`` and its kin write to global memory with no branch.
store_16_bits_if, store_word_if = _store_if("u16", 1), _store_if("u32", 1)
store_2_words_if = _store_if("v2.u32", 2)
#: ``one_if_at_least(value, limit)`` is 1.0 or 0.0. A comparison's result takes three times as long
#: to reach an instruction, and a thread can hold only seven.
one_if_at_least = instruction("set.ge.f32.f32 $0, $1, $2;", f32, f32, f32)
#: ``add_in_shared_if(address, value, condition)`` is atomic, and needs no branch.
add_in_shared_if = instruction(
    "{.reg .pred p; setp.ne.u32 p, $2, 0; @p red.shared.add.s32 [$0], $1;}",
    None,
    *[i32] * 3,
    ordered=True,
)
#: ``lower_in_shared_if(address, value, condition)`` likewise keeps the unsigned minimum.
lower_in_shared_if = instruction(
    "{.reg .pred p; setp.ne.u32 p, $2, 0; @p red.shared.min.u32 [$0], $1;}",
    None,
    *[i32] * 3,
    ordered=True,
)
#: ``store_in_shared_if(address, value, condition)`` likewise writes a word.
store_in_shared_if = instruction(
    "{.reg .pred p; setp.ne.u32 p, $2, 0; @p st.shared.u32 [$0], $1;}",
    None,
    *[i32] * 3,
    ordered=True,
)
#: The upper half of the product of two unsigned 64-bit numbers.
high_product = instruction("mul.hi.u64 $0, $1, $2;", i64, i64, i64)
#: ``dp4a(a, b, total)`` adds the products of four pairs of signed bytes.
dp4a = instruction("dp4a.s32.s32 $0, $1, $2, $3;", i32, u32, u32, i32)
#: ``permute(a, b, selector)`` picks four of the eight bytes by the selector's nibbles.
permute = instruction("prmt.b32 $0, $1, $2, $3;", u32, u32, u32, u32)
#: A product that the compiler may not fuse into a sum, as it would in some copies and not others.
multiply_unfused = instruction("mul.rn.f32 $0, $1, $2;", f32, f32, f32)
#: These work on words that hold two halves.
low_halves = instruction("{.reg .f16 a, b; mov.b32 {a, b}, $1; mov.b32 $0, {a, a};}", u32, u32)
high_halves = instruction("{.reg .f16 a, b; mov.b32 {a, b}, $1; mov.b32 $0, {b, b};}", u32, u32)
subtract_halves = instruction("sub.rn.f16x2 $0, $1, $2;", u32, u32, u32)
fma_halves = instruction("fma.rn.f16x2 $0, $1, $2, $3;", u32, u32, u32, u32)
round_to_int = instruction("cvt.rni.s32.f32 $0, $1;", i32, f32)
#: Not `bar.sync`, which hangs unless a warp arrives at one instruction: Python 3.12 gives each
#: branch its own copy of a function's last call.
sync_block = instruction("barrier.sync 0;", None, ordered=True)
sync_warp = instruction("bar.warp.sync -1;", None, ordered=True)

for _declared, _text, _result, *_operands in (
    (core.to_float, "cvt.rn.f32.s32 $0, $1;", f32, i32),
    (core.word_to_float, "mov.b32 $0, $1;", f32, u32),
    (core.half_to_float, "{.reg .f16 a, b; mov.b32 {a, b}, $1; cvt.f32.f16 $0, a;}", f32, u32),
    (
        core.halves_to_floats,
        "{.reg .f16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}",
        types.UniTuple(f32, 2),
        u32,
    ),
    (core.float_to_half, "{.reg .b16 a; cvt.rn.f16.f32 a, $1; cvt.u32.u16 $0, a;}", i32, f32),
    (core.at_most, "min.f32 $0, $1, $2;", f32, f32, f32),
    (core.at_least, "max.f32 $0, $1, $2;", f32, f32, f32),
    (core.exp2, "ex2.approx.ftz.f32 $0, $1;", f32, f32),
    (core.fma, "fma.rn.f32 $0, $1, $2, $3;", f32, f32, f32, f32),
):
    _declared.on("cuda")(inline_ptx(_text, _result, *_operands))
core.prefetch.on("cuda")(lambda pointer: (types.none(pointer), lambda *unused: None))

_wait_for_earlier_kernels = instruction("griddepcontrol.wait;", None, ordered=True)
_let_next_kernel_start = instruction("griddepcontrol.launch_dependents;", None, ordered=True)
_prefetch = instruction("prefetch.global.L2 [$0];", None, i64, ordered=True)
_prefetch_span = instruction(
    "cp.async.bulk.prefetch.L2.global [$0], $1;", None, i64, u32, ordered=True
)
_start_copy, _start_cached_copy = (
    instruction(f"cp.async.{cache}.shared.global [$0], [$1], 16;", None, i32, i64, ordered=True)
    for cache in ("cg", "ca")
)
_finish_copies = instruction("cp.async.wait_all;", None, ordered=True)


@device_function
def let_next_kernel_start() -> None:
    if is_hopper():
        _let_next_kernel_start()


@device_function
def wait_for_earlier_kernels() -> None:
    if is_hopper():
        _wait_for_earlier_kernels()


def _wait_for_inputs() -> None:
    let_next_kernel_start()
    wait_for_earlier_kernels()


#: Both of those, which is how most kernels begin.
wait_for_inputs = device_function(lambda: None, on_gpu=_wait_for_inputs)


@device_function
def prefetch_to_l2(place: Pointer[u8]) -> None:
    _prefetch(address_of(place))


@device_function
def prefetch_span(start: Pointer[u8], size: i64) -> None:
    """Start reading bytes into L2, on Hopper. Safe before `wait_for_inputs`. Multiples of 16."""
    if is_hopper():
        _prefetch_span(address_of(start), size)


@device_function
def copy_async(shared: Pointer[u32], source: Pointer[u32], cached: bool = False) -> None:
    """Copy four aligned words from global to shared memory, by the next `wait_for_copies`.

    `cached` words stay in L1 for other blocks.
    """
    if not is_ampere():
        store_4_words(shared, load_4_words(source))
    elif cached:
        _start_cached_copy(shared_address(shared), address_of(source))
    else:
        _start_copy(shared_address(shared), address_of(source))


@device_function
def wait_for_copies() -> None:
    """Wait for this thread's copies. Other threads see them after a barrier."""
    if is_ampere():
        _finish_copies()


_to_halves_in_turn = instruction(
    "{.reg .f16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b};}",
    u32,
    f32,
    f32,
)
_to_halves, _to_bfloat16s = (
    instruction(f"cvt.rn.{kind}x2.f32 $0, $2, $1;", u32, f32, f32) for kind in ("f16", "bf16")
)


@device_function
def floats_to_halves(low: f32, high: f32) -> u32:
    return _to_halves(low, high) if is_ampere() else _to_halves_in_turn(low, high)


@device_function
def floats_to_bfloat16s(low: f32, high: f32) -> u32:
    if is_ampere():
        return _to_bfloat16s(low, high)
    return u32(float_to_bfloat16(low) & 0xFFFF | float_to_bfloat16(high) << 16)


@device_function
def grid_thread() -> i64:
    """This thread's number in the whole launch."""
    return i64(block_index()) * block_size() + thread_index()


@device_function
def grid_size() -> i64:
    return i64(block_count()) * block_size()
