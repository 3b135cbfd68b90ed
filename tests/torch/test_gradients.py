"""The products' gradients against autograd on their dequantized weights, eagerly and compiled."""

import gc

import pytest

import numbakern as nk

torch = pytest.importorskip("torch")

from numbakern.torch_ops import linear as linear_operators  # noqa: E402
from tests.torch.compiling import OperatorCalls, compiled, needs_torch_2_13  # noqa: E402

EXPERTS, TOKENS, HIDDEN, INNER = 3, 5, 64, 32
#: With a repeat, and ids outside the stack.
IDS = [[0, 2], [1, 1], [-1, 0], [2, 3], [2, 0]]


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device.name)


def assert_gradients(ours, reference, inputs, tolerance=1e-3):
    def gradients(function, dtype=None):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        y = function(*leaves)
        weighting = torch.arange(y.numel(), device=y.device).reshape(y.shape).cos()
        return y, *torch.autograd.grad(y, leaves, weighting.to(y.dtype))

    for found, expected in zip(gradients(ours), gradients(reference, torch.float64), strict=True):
        assert found.dtype == inputs[0].dtype and found.shape == expected.shape
        assert (found - expected).norm() < tolerance * expected.norm()


def floats(w):
    return nk.dequantize(w).double()


def by_expert(x, stack, ids, bias):
    is_inside = (ids >= 0) & (ids < len(stack))
    ids, x = ids.clamp(0, len(stack) - 1), x if x.ndim == 3 else x[:, None]
    return ((floats(stack)[ids] @ x[..., None])[..., 0] + bias[ids]) * is_inside[..., None]


def gated(name, gate, up):
    if name == "swiglu_oai":
        gate = gate.clamp(max=7)
        return gate / (1 + torch.exp(-1.702 * gate)) * (up.clamp(-7, 7) + 1)
    if name == "silu":
        return gate / (1 + torch.exp(-gate)) * up
    return gate / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=needs_torch_2_13)])
@pytest.mark.parametrize("shape", [(HIDDEN,), (2, 3, HIDDEN)])
def test_quantized_linear(normal, monkeypatch, shape, is_compiled):
    monkeypatch.setattr(linear_operators, "_CHUNK_WEIGHTS", {"cpu": 1000, "cuda": 1000})
    w = nk.quantize(normal(40, HIDDEN), "q8_0")

    def ours(x, bias):
        return nk.quantized_linear(x, w, bias, precise=True)

    ours = compiled(ours)[0] if is_compiled else ours
    assert_gradients(ours, lambda x, bias: x @ floats(w).T + bias, [normal(*shape), normal(40)])


def test_bfloat16_with_rounded_activations_and_a_result_changed_in_place(normal):
    w = nk.quantize(normal(40, HIDDEN), "q8_0")
    x = normal(3, HIDDEN).bfloat16()
    assert_gradients(
        lambda x: nk.quantized_linear(x, w).mul_(2), lambda x: 2 * x @ floats(w).T, [x], 0.02
    )


def test_a_second_derivative(normal):
    w, x = nk.quantize(normal(40, HIDDEN), "q8_0"), normal(HIDDEN).requires_grad_()
    loss = nk.quantized_linear(x, w, precise=True).square().sum() / 2
    torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()
    expected = (floats(w).T @ floats(w)).sum(0)
    assert (x.grad - expected).norm() < 1e-3 * expected.norm()


def test_out_gets_the_history(normal):
    w, x = nk.quantize(normal(40, HIDDEN), "q8_0"), normal(2, HIDDEN).requires_grad_()
    out = normal(2, 40)
    assert nk.quantized_linear(x, w, out=out) is out
    out.sum().backward()
    assert torch.allclose(x.grad.double(), floats(w).sum(0), atol=1e-2)
    with pytest.raises(ValueError, match="out has shape"):
        nk.quantized_linear(x, w, out=normal(3, 2, 40))


def test_recurring_calls_keep_their_gradients_and_save_no_tensor(normal):
    w, saved = nk.quantize(normal(40, HIDDEN), "q8_0"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        for tokens in [1, 2, 3] * 10:
            x = normal(tokens, HIDDEN)
            assert not nk.quantized_linear(x, w).requires_grad
            y = nk.quantized_linear(x.requires_grad_(), w)
    expected = floats(w).sum(0)
    del w
    gc.collect()
    y.sum().backward()
    assert not saved and torch.allclose(x.grad.double(), expected, atol=1e-2)


@pytest.mark.parametrize("shape", [(TOKENS, HIDDEN), (TOKENS, 2, HIDDEN)])
def test_expert_linear(device, normal, shape):
    stack = nk.quantize(normal(EXPERTS, INNER, HIDDEN), "q8_0")
    assert_gradients(
        lambda x, bias: nk.expert_linear(x, stack, IDS, bias, precise=True),
        lambda x, bias: by_expert(x, stack, torch.tensor(IDS, device=device.name), bias),
        [normal(*shape), normal(EXPERTS, INNER)],
    )


@pytest.mark.parametrize(
    ("activation", "biases", "is_compiled"),
    [
        pytest.param("silu", "apart", True, marks=needs_torch_2_13),
        ("gelu_tanh", "together", False),
        ("swiglu_oai", "halves", False),
    ],
)
def test_moe(device, normal, activation, biases, is_compiled):
    """Gate and up are "apart", or one stack whose bias is "together" or in "halves"."""
    ids, both = torch.tensor(IDS, device=device.name), normal(EXPERTS, 2 * INNER, HIDDEN) / 2
    gate, up, merged = (nk.quantize(values, "q8_0") for values in (*both.chunk(2, 1), both))
    down = nk.quantize(normal(EXPERTS, HIDDEN, INNER), "q8_0")
    stacks = (gate, up, down) if biases == "apart" else (merged, None, down)

    def ours(x, weights, gate_bias, up_bias, down_bias):
        if biases == "together":
            gate_bias, up_bias = torch.cat([gate_bias, up_bias], 1), None
        given = {"gate_bias": gate_bias, "up_bias": up_bias, "down_bias": down_bias}
        return nk.moe(x, *stacks, ids, weights, activation=activation, precise=True, **given)

    def reference(x, weights, gate_bias, up_bias, down_bias):
        hidden = gated(
            activation, by_expert(x, gate, ids, gate_bias), by_expert(x, up, ids, up_bias)
        )
        return (by_expert(hidden, down, ids, down_bias) * weights[..., None]).sum(1)

    inputs = [normal(TOKENS, HIDDEN), normal(TOKENS, 2)]
    inputs += [normal(EXPERTS, width) for width in (INNER, INNER, HIDDEN)]
    assert_gradients(compiled(ours)[0] if is_compiled else ours, reference, inputs, 3e-3)


def test_every_operator_of_the_products_passes_opcheck(device, normal):
    w, stack = (nk.quantize(normal(*shape, 32, 32), "q8_0") for shape in ((), (EXPERTS,)))
    x, ids = normal(TOKENS, 32).requires_grad_(), torch.tensor(IDS, device=device.name)
    with OperatorCalls() as recorded:
        y = nk.moe(
            nk.quantized_linear(x, w, normal(32)), stack, stack, stack, ids, normal(TOKENS, 2)
        )
        y.sum().backward()
        linear_operators.operator_for(
            "dequantize", given := {"w": w, "rows": ids.clamp(0), "dtype": "float32", "out": None}
        )(**given)
    defined = {name for name in torch.ops.numbakern if name != "name"}
    tested_elsewhere = {"sampling", "refuse_gradient", "layer_linear", "layer_moe"}
    assert {*recorded.calls} == defined - tested_elsewhere
    for name, (operator, arguments) in recorded.calls.items():
        first = arguments[0].detach()
        has_gradient = first.is_floating_point() and name != "transposed_expert_linear"
        rest = [each.detach() if torch.is_tensor(each) else each for each in arguments[1:]]
        torch.library.opcheck(operator, (first.requires_grad_(has_gradient), *rest))
