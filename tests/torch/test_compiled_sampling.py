"""The sampling functions inside `torch.compile(fullgraph=True)`."""

import inspect
import sys
import types

import pytest

import numbakern as nk
from tests.api.calls import CHANGED, call_named, converted

torch = pytest.importorskip("torch")

from tests.torch.compiling import compiled, recording_backend  # noqa: E402

#: `get_seed_and_offset` takes no arrays.
FUNCTIONS = [
    name
    for name in nk.sampling.__all__
    if inspect.isfunction(getattr(nk.sampling, name)) and name != "get_seed_and_offset"
]


def tensors_of(name, device):
    function, arguments = call_named(name, device)
    return function, converted(arguments, lambda a: torch.tensor(a.copy(), device=device.name))


def assert_same(found, expected):
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def assert_compiles(function, make_arguments):
    """The results, what is written, and the shapes that the compiler was promised."""
    ours, theirs, calls = make_arguments(), make_arguments(), []
    run = torch.compile(
        lambda given: function(**given), fullgraph=True, backend=recording_backend(calls)
    )
    with torch.inference_mode():
        assert_same(run(ours), function(**theirs))
    for key in ours:
        if key in CHANGED or key.endswith("out"):
            assert_same(ours[key], theirs[key])
    ((operator, arguments),) = calls
    torch.library.opcheck(operator, arguments, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_what_it_does_eagerly(device, name):
    assert_compiles(getattr(nk.sampling, name), lambda: tensors_of(name, device)[1])


def variants(rows):
    def empty(*shape, dtype=torch.float32):
        return rows.new_zeros(shape, dtype=dtype)

    penalties = nk.sampling.Penalties(empty(3, 2, dtype=torch.int64), repetition=1.5)
    softcapped = (*(empty(3, dtype=torch.int64) for _ in "ab"), empty(3), empty(3, 50).bfloat16())
    return [
        ("sample", {"seed": 2**64 - 1, "top_k": [1, 2, 3], "out": empty(3, dtype=torch.int64)}),
        ("sample", {"seed": 1, "indices": [[0, 2]], "temperature": float("inf")}),
        ("sample", {"seed": 1, "penalties": penalties, "softcap": 2.0}),
        ("softmax", {"out_dtype": torch.bfloat16}),
        ("apply_penalties", {"output_ids": None, "out": empty(3, 50).half()}),
        ("log_probs", {"token_ids": [1, 2, 3], "lse_out": empty(3)}),
        ("sampling_from_logits", {"seed": 1, "return_logprob": True}),
        (
            "top_k_top_p_sampling_from_logits",
            {"top_k": 5, "top_p": 0.9, "seed": 1, "kept_logprob_out": empty(3)},
        ),
        (
            "softcap_sampling_from_logits",
            {"temperature": 1.0, "seed": 1, "softcap": 3.0, "out": softcapped},
        ),
    ]


@pytest.mark.parametrize("number", range(len(variants(torch.zeros(1)))))
def test_other_kinds_of_arguments(device, number):
    logits = torch.linspace(-3, 3, 150, device=device.name).reshape(3, 50)
    function = getattr(nk.sampling, variants(logits)[number][0])
    assert_compiles(function, lambda: {"logits": logits, **variants(logits)[number][1]})


def test_the_operator_passes_opcheck(device):
    calls, logits = [], torch.randn(3, 50, device=device.name)
    draw = torch.compile(
        lambda x: nk.sample(x, top_k=5), fullgraph=True, backend=recording_backend(calls)
    )
    draw(logits)
    torch.library.opcheck(*calls[0])
    torch.library.opcheck(torch.ops.numbakern.refuse_gradient.default, (0 * logits,))


def test_batch_sizes_offsets_and_temperatures_share_their_graphs(device):
    def draw(logits, step, temperature):
        return nk.sample(logits, temperature=temperature, seed=5, offset=step)

    run, counter = compiled(draw)
    with torch.inference_mode():
        for step in range(2, 14):
            arguments = torch.randn(step, 100, device=device.name), step, step / 8
            assert_same(run(*arguments), draw(*arguments))
    assert counter.frame_count <= 2


def test_dynamic_shapes_from_the_start(device):
    def rank(logits, k):
        return nk.sampling.top_k(nk.sampling.softmax(logits), k)

    run, counter = compiled(rank, dynamic=True)
    for batch in (2, 5, 9):
        logits = torch.randn(batch, 40, device=device.name)
        assert_same(run(logits, 3), rank(logits, 3))
    assert counter.frame_count == 1


@pytest.mark.parametrize("seed", [None, [None, 7] * 8], ids=["none", "some"])
def test_unseeded_draws_change_from_call_to_call(device, seed):
    def draw(logits):
        return nk.sample(logits, seed=seed), nk.sample(logits, seed=seed)

    # On a GPU, the later calls replay a CUDA graph.
    settings = {"mode": "reduce-overhead"} if device.name == "cuda" else {"backend": "aot_eager"}
    run, logits = (
        torch.compile(draw, fullgraph=True, **settings),
        torch.zeros(16, 9999, device=device.name),
    )
    with torch.inference_mode():
        draws = [tuple(tokens.tolist()) for _ in range(6) for tokens in run(logits)]
    assert len(set(draws)) == 12 and all(len(set(tokens[::2])) > 4 for tokens in draws)
    if seed:
        assert {tokens[1::2] for tokens in draws} == {tuple(draw(logits)[0].tolist()[1::2])}


def test_bad_input_gets_the_eager_error(device):
    run, _ = compiled(lambda logits: nk.sample(logits, top_p=1.5))
    with pytest.raises(ValueError, match=r"top_p is 1\.5"):
        run(torch.zeros(2, 9, device=device.name))


def test_only_a_backward_pass_through_a_result_is_refused(device):
    run, _ = compiled(lambda x: (x.square().sum(), nk.sampling.softmax(x), nk.sample(x)))
    x = torch.ones(2, 9, device=device.name, requires_grad=True)
    run(x)[0].backward()
    assert x.grad.eq(2).all()
    with pytest.raises(RuntimeError, match="computes no gradients"):
        run(x)[1].sum().backward()


def test_penalties_made_inside_the_graph(device):
    def draw(logits, history):
        penalties = nk.sampling.Penalties(history, presence=1e4)
        return nk.sample(logits, temperature=0.0, penalties=penalties)

    logits = torch.arange(50.0, device=device.name).expand(3, 50)
    history = torch.tensor([[49, 48], [49, 0], [0, 0]], device=device.name)
    assert compiled(draw)[0](logits, history).tolist() == [47, 48, 49]


def test_a_lazy_module_is_left_alone(monkeypatch):
    class Lazy(types.ModuleType):
        @property
        def __class__(self):
            monkeypatch.setitem(sys.modules, f"loaded_{len(sys.modules)}", sys)
            return types.ModuleType

    monkeypatch.setitem(sys.modules, "lazy", Lazy("lazy"))
    softmax = compiled(lambda logits: nk.sampling.softmax(logits))[0]
    assert softmax(torch.zeros(1, 4)).tolist() == [[0.25] * 4]
