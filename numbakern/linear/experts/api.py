"""`expert_linear` and `moe`: checks, scratch memory, and the order of the steps."""

from __future__ import annotations

from typing import Any, NamedTuple

from numbakern.linear import experts
from numbakern.linear.api import read_floats
from numbakern.linear.experts import ACTIVATIONS, MOST_EXPERTS, Gating, Inputs, Product, Routing
from numbakern.linear.formats import GROUP, WORD_BYTES
from numbakern.linear.matrix import QuantizedExperts, expert_words, format_in, stack_in, tiles_of
from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOAT32, FLOATS, INTEGERS, KERNEL_FLOATS, computed_as
from numbakern.runtime.host.buffer import ALIGNMENT, Array, Buffer
from numbakern.runtime.host.checks import check_choice, check_dtype, check_flag, check_ndim
from numbakern.runtime.host.dispatch import Backends, context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned_for

_BACKENDS = Backends("numbakern.linear.experts")
#: Longer batches go through in chunks, each of which reads its experts anew.
_MOST_SCRATCH_BYTES = 250_000_000


@planned_for("stack")
def expert_linear(
    x: Array,
    stack: QuantizedExperts,
    ids: Array,
    bias: Array | None = None,
    *,
    precise: bool = False,
    out: Array | None = None,
) -> Array:
    """Compute ``stack[e] @ x[t] + bias[e]`` for each ``e = ids[t, j]``, as ``(T, k, out)``.

    `ids` is ``(T, k)``. `x` is ``(T, in)``, or ``(T, k, in)`` with an input for each choice, and
    gives the result its dtype. An id outside the stack gives zeros. `precise` is as in
    `quantized_linear`.

    Example:
        >>> stack = QuantizedExperts(np.zeros((8, 64, 144), np.uint8), "q4_k")
        >>> expert_linear(np.ones((3, 256), np.float32), stack, [[0, 7]] * 3).shape
        (3, 2, 64)
    """
    stack, precise = _read_stack("stack", stack), check_flag("precise", precise)
    count, rows, columns = stack.shape
    with context_of("x", x) as context:
        inputs, chosen = context.view("x", x), _read_ids(context, ids)
        dtype, (tokens, k) = check_dtype("x", inputs.dtype, FLOATS), chosen.shape
        if inputs.shape != ((tokens, columns) if inputs.ndim == 2 else (tokens, k, columns)):
            raise ValueError(
                f"x has shape {inputs.shape}; expected {(tokens, columns)} or "
                f"{(tokens, k, columns)} to match ids and stack"
            )
        inputs = context.dense(inputs, computed_as(dtype))
        biases = _read_bias(context, "bias", bias, count, rows)
        read = inputs, chosen, biases
        output = Output(context, out, (tokens, k, rows), dtype, computed_as(dtype), read)
        layer = _Layer(count, (_product(context, "stack", stack, biases, precise, inputs.dtype),))
        _run(context, layer, inputs, chosen, None, output.target)
        return output.deliver()


@planned_for("gate")
def moe(
    x: Array,
    gate: QuantizedExperts,
    up: QuantizedExperts | None,
    down: QuantizedExperts,
    ids: Array,
    weights: Array,
    *,
    activation: str = "silu",
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    precise: bool = False,
    out: Array | None = None,
) -> Array:
    """A layer of gated experts: each token's weighted sum over its choices, as ``(T, hidden)``.

    `x` is ``(T, hidden)``; `ids` and `weights` are ``(T, k)``. Expert e gives
    ``down[e] @ activation(gate[e] @ x + gate_bias[e], up[e] @ x + up_bias[e]) + down_bias[e]``, and
    an id outside the stacks gives zeros. `activation` is "silu", "gelu_tanh" or "swiglu_oai".

    With ``up=None``, `gate` holds both, gate rows first, and so may `gate_bias`.

    Example:
        >>> stack = QuantizedExperts(np.zeros((8, 256, 144), np.uint8), "q4_k")
        >>> moe(np.ones((1, 256), np.float32), stack, stack, stack, [[0, 7]], [[0.6, 0.4]]).shape
        (1, 256)
    """
    gate, down = _read_stack("gate", gate), _read_stack("down", down)
    up = None if up is None else _read_stack("up", up)
    count, intermediate, hidden = _check_stacks(gate, up, down)
    gating = ACTIVATIONS[check_choice("activation", activation, ACTIVATIONS)]
    precise = check_flag("precise", precise)
    with context_of("x", x) as context:
        inputs, chosen = context.view("x", x), _read_ids(context, ids)
        dtype, shape = check_dtype("x", inputs.dtype, FLOATS), (chosen.shape[0], hidden)
        if inputs.shape != shape:
            raise ValueError(f"x has shape {inputs.shape}; expected {shape} to match ids and gate")
        inputs = context.dense(inputs, computed_as(dtype))
        factors = read_floats(context, "weights", weights, chosen.shape)
        of_up = _read_bias(context, "up_bias", up_bias, count, intermediate)
        gate_rows = gate.shape[1] if up_bias is None else intermediate
        of_gate = _read_bias(context, "gate_bias", gate_bias, count, gate_rows)
        of_down = _read_bias(context, "down_bias", down_bias, count, hidden)
        read = inputs, chosen, factors, of_gate, of_up, of_down
        output = Output(context, out, shape, dtype, computed_as(dtype), read)
        if up is None and of_up is not None:
            of_gate = _side_by_side(context, of_gate, of_up)
        first = [_product(context, "gate", gate, of_gate, precise, inputs.dtype)]
        first += [] if up is None else [_product(context, "up", up, of_up, precise, inputs.dtype)]
        last = _product(context, "down", down, of_down, precise, FLOAT32)
        layer = _Layer(count, tuple(first), gating, last)
        _run(context, layer, inputs, chosen, factors, output.target)
        return output.deliver()


def _read_stack(name: str, value: Any) -> QuantizedExperts:
    stack = stack_in(name, value)
    if len(stack) > MOST_EXPERTS:
        raise ValueError(f"{name} has {len(stack)} experts; expected {MOST_EXPERTS} at most")
    return stack


def _check_stacks(
    gate: QuantizedExperts, up: QuantizedExperts | None, down: QuantizedExperts
) -> tuple[int, int, int]:
    """The number of experts, the intermediate size and the hidden size."""
    count, rows, hidden = gate.shape
    if up is None and rows % 2:
        raise ValueError(f"gate has {rows} rows and up is None; expected as many for each of them")
    if up is not None and up.shape != gate.shape:
        raise ValueError(f"up has shape {up.shape}; expected {gate.shape} to match gate")
    intermediate = rows // 2 if up is None else rows
    if down.shape != (expected := (count, hidden, intermediate)):
        raise ValueError(f"down has shape {down.shape}; expected {expected} to match gate")
    return count, intermediate, hidden


def _read_ids(context: Any, ids: Array) -> Buffer:
    chosen = context.small("ids", ids, INTEGERS)
    check_ndim("ids", chosen, 2)
    if chosen.shape[1] > MOST_EXPERTS:
        raise ValueError(f"ids has {chosen.shape[1]} for a token; expected {MOST_EXPERTS} at most")
    return chosen


def _read_bias(context: Any, name: str, bias: Array | None, count: int, rows: int) -> Any:
    return None if bias is None else read_floats(context, name, bias, (count, rows))


def _side_by_side(context: Any, of_gate: Buffer | None, of_up: Buffer) -> Buffer:
    count, rows = of_up.shape
    both = context.temporary((count, 2 * rows), FLOAT32)
    if of_gate is None:
        context.fill_bytes(both, 0)
    for start, bias in ((0, of_gate), (WORD_BYTES * rows, of_up)):
        if bias is not None and bias.size:
            half = Buffer(
                both.address + start, bias.shape, FLOAT32, both.array, both.byte_strides()
            )
            context.copy(half, bias)
    return both


def _product(
    context: Any, name: str, stack: QuantizedExperts, bias: Any, precise: bool, x_dtype: Any
) -> Product:
    format_, tiles = format_in(stack, QuantizedExperts), tiles_of(stack, context, name)
    quantize_x = format_.codes is not None and not precise
    x_code = KERNEL_FLOATS.index(x_dtype)
    return Product(format_, quantize_x, x_code, tiles, expert_words(stack), nl.floats(bias))


class _Layer(NamedTuple):
    experts: int
    #: The products with x. Their results follow one another, as [products, pairs, N].
    first: tuple[Product, ...]
    gating: Gating | None = None
    down: Product | None = None


class _Scratch:
    """The sizes for a chunk of `tokens`. Results and activations share one piece, results first:
    down's overwrite the gate's and up's, which are of no more use once they are gathered.
    """

    def __init__(self, context: Any, layer: _Layer, tokens: int, k: int) -> None:
        backend = _BACKENDS[context]
        products = (*layer.first, layer.down) if layer.down else layer.first
        self.grouping = grouping = backend.choose_grouping(
            context, products, tokens, k, layer.experts
        )
        pairs, rows = tokens * k, len(layer.first) * layer.first[0].tiles.rows
        self.first_activations = self.last_activations = _result_bytes(pairs, rows)
        sizes = [backend.activation_bytes(grouping, product) for product in layer.first]
        shared = self.first_activations + max(sizes)
        if down := layer.down:
            self.last_activations = _result_bytes(pairs, max(rows, down.tiles.rows))
            shared = max(shared, self.last_activations + backend.activation_bytes(grouping, down))
        of_segments = WORD_BYTES * experts.SEGMENT_WORDS * grouping.most_segments
        self.sizes = WORD_BYTES * pairs, WORD_BYTES * pairs, of_segments, shared


def _result_bytes(pairs: int, rows: int) -> int:
    """The CPU reads whole vectors, also at the end of the last row."""
    return WORD_BYTES * (pairs * rows + GROUP) + (ALIGNMENT - 1) & -ALIGNMENT


def _run(context: Any, layer: _Layer, x: Buffer, ids: Buffer, weights: Any, out: Buffer) -> None:
    if not out.size:
        return
    if not (ids.size and layer.experts):
        context.fill_bytes(out, 0)
        return
    backend, (tokens, k), chunks = _BACKENDS[context], ids.shape, 1
    scratch = _Scratch(context, layer, tokens, k)
    while sum(scratch.sizes) > _MOST_SCRATCH_BYTES and chunks < tokens:
        context.forgo_plan()
        chunks = min(chunks + 1 + chunks // 8, tokens)
        scratch = _Scratch(context, layer, nl.ceil_div(tokens, chunks), k)
    positions, order, segments, results = context.scratch(*scratch.sizes)
    grouping, columns = scratch.grouping, x.shape[-1]
    tables = positions, order, segments, grouping.most_segments
    for chunk in range(chunks):
        first = tokens * chunk // chunks if chunk else 0
        count = tokens * (chunk + 1) // chunks - first
        chosen, pairs = nl.integers(ids.rows(first, count)), count * k
        routing = backend.route(context, grouping, Routing(chosen, pairs, layer.experts, *tables))
        inputs = experts.inputs_from_x(x.rows(first, count), columns, k if x.ndim == 2 else 1)
        step, words = (context, grouping, routing), results + scratch.first_activations
        backend.multiply(*step, layer.first, inputs, words, results)
        target = nl.floats(out.rows(first, count))
        if layer.down:
            inputs, words = _gated_inputs(layer, pairs, results), results + scratch.last_activations
            backend.multiply(*step, (layer.down,), inputs, words, results)
            terms = count, k, nl.floats(weights.rows(first, count))
        else:
            terms = pairs, 1, nl.floats(None)
        backend.combine(context, routing, results, out.shape[-1], *terms, target)
        context.flush()


def _gated_inputs(layer: Any, pairs: int, results: Any) -> Inputs:
    columns, stride = layer.down.tiles.columns, layer.first[0].tiles.rows
    ups = results + WORD_BYTES * (columns if len(layer.first) == 1 else pairs * columns)
    return Inputs(nl.Floats(results, nl.FLOAT32_CODE), ups, columns, stride, 1, layer.gating)
