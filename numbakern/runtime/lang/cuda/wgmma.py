"""Hopper's asynchronous products, by a *warpgroup* of four warps. Only capability 9.0 has them.

Each warp gives 16 rows from its registers, and gets their sums, both in the order of `mma`. The
columns lie in shared memory with the 128-byte swizzle: each has 64 values, and its 16-byte piece p
lies at ``p ^ column % 8``. They start at a multiple of 1,024 bytes.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types

from numbakern.runtime.lang.core import i32, intrinsic
from numbakern.runtime.lang.cuda.ptx import instruction

#: The instructions along a column, and a lane's words of the rows for each.
_STEPS, _ROW_WORDS = 4, 4
#: A descriptor's upper half: 1,024 bytes from eight columns to the next eight, and the swizzle.
_LAYOUT = 1024 >> 4 | 1 << 30


def _on_sums(builder: Any, text: str, sums: Any, count: int, inputs: Sequence[Any] = ()) -> None:
    """Operands are the sums as results, the sums again, and `inputs`. Tying the first two keeps
    the sums in their registers while the tensor cores work on them.
    """
    places = [builder.gep(sums, [ir.IntType(32)(at)]) for at in range(count)]
    operands = [*map(builder.load, places), *inputs]
    constraints = ["=f"] * count + [*map(str, range(count))] + ["r"] * len(inputs) + ["~{memory}"]
    kind = ir.FunctionType(
        ir.LiteralStructType([ir.FloatType()] * count), [value.type for value in operands]
    )
    code = ir.InlineAsm(kind, text, ",".join(constraints), side_effect=True)
    results = builder.call(code, operands, attrs=("convergent",))
    for at, place in enumerate(places):
        builder.store(builder.extract_value(results, at), place)


def _registers(first: int, count: int) -> str:
    return "{" + ",".join(f"${first + at}" for at in range(count)) + "}"


def warpgroup_product(kind: str, columns: int) -> Any:
    """Make ``start(sums, rows, shared_address)``, for "f16" or "bf16".

    Both arrays are local: sums[columns / 2] and rows[4 steps, 4 words]. No operand may change until
    the product has ended.
    """
    count = columns // 2
    steps = "".join(
        f"add.u32 low, start, {2 * step}; mov.b64 descriptor, {{low, {_LAYOUT}}};"
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {_registers(0, count)},"
        f"{_registers(2 * count + step * _ROW_WORDS, _ROW_WORDS)}, descriptor, 1, 1, 1, 0;\n"
        for step in range(_STEPS)
    )
    text = (
        "{.reg .b32 start, low; .reg .b64 descriptor;"
        f"bfe.u32 start, ${2 * count + _STEPS * _ROW_WORDS}, 4, 14; wgmma.fence.sync.aligned;\n"
        f"{steps}wgmma.commit_group.sync.aligned;}}"
    )

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        places = (builder.gep(args[1], [ir.IntType(32)(at)]) for at in range(_STEPS * _ROW_WORDS))
        _on_sums(builder, text, args[0], count, [*map(builder.load, places), args[2]])

    return intrinsic(lambda sums, rows, shared_address: (types.none(sums, rows, i32), emit))


def warpgroup_wait(columns: int, left_running: int) -> Any:
    """Make ``wait(sums)``, for all products on those sums but the last `left_running`."""
    text = f"wgmma.wait_group.sync.aligned {left_running};"

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _on_sums(builder, text, args[0], columns // 2)

    return intrinsic(lambda sums: (types.none(sums), emit))


def register_limit(change: str, registers: int) -> Any:
    """Make the function by which a warpgroup gives up registers ("dec") or takes them ("inc")."""
    return instruction(f"setmaxnreg.{change}.sync.aligned.u32 {registers};", None, ordered=True)
