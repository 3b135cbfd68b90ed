"""A planned call gives what the ordinary Python gives, errors included."""

import contextlib
import gc
import inspect
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from numbakern.runtime.host import context, plans
from tests.api.calls import NAMES, OUTPUTS, call_named, converted, outcome
from tests.cache.caches import numbered_table

#: These make objects or wait for the device, and take far longer than their checks.
UNPLANNED = {"quantize", "QuantizedMatrix", "from_float", "from_torch_prepacked", "EmbeddingTable"}
UNPLANNED |= {"EmbeddingCache", "EmbeddingCache, pruned", "estimate_nbytes", "QuantizedExperts"}
UNPLANNED |= {"update", "invalidate", "warm"}
LOGITS = np.random.default_rng(0).standard_normal((40, 70), np.float32)


@pytest.fixture(scope="module", autouse=True)
def plan_at_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans.Plans, "is_due", lambda self: True)
        yield


@pytest.fixture
def contexts(monkeypatch):
    """Grows with each call that runs as ordinary Python, or is traced."""
    made, start = [], context.Context.__init__
    monkeypatch.setattr(context.Context, "__init__", lambda *given: made.append(start(*given)))
    return made


@contextlib.contextmanager
def without_plans():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans.Plans, "is_due", lambda self: False)
        patch.setattr(plans.Plans, "__iter__", lambda self: iter(()))
        yield


def settle(device, call):
    """A stream's first calls set up scratch memory and wait for a repack."""
    for _ in range(3):
        call()
        device.numpy(device.array([0]))


@pytest.mark.parametrize("kind", ["native", "torch"])
@pytest.mark.parametrize("name", sorted({*NAMES} - UNPLANNED))
def test_every_function_gets_a_plan_that_agrees(device, name, kind, contexts, request):
    (function, arguments), convert = call_named(name, device), device.array
    if kind == "torch":
        torch = request.getfixturevalue("torch")

        def convert(array):
            return torch.tensor(array.copy(), device=device.name)

    with without_plans():
        expected = outcome(function, converted(arguments, convert))
    assert contexts
    forms = [{}]
    for key in OUTPUTS & {*inspect.signature(function).parameters}:
        forms.append({key: function(**converted(arguments, convert))})
    for form in forms:
        settle(device, lambda form=form: function(**converted(arguments, convert), **form))
        contexts.clear()
        for out in form.values():
            out[...] = 0
        assert outcome(function, converted(arguments, convert) | form) == expected
        assert not contexts


def test_one_plan_serves_changing_sizes_and_scalars(device, contexts):
    logits = device.array(LOGITS)
    cache = nk.EmbeddingCache([numbered_table(99, 4)], device=device.name, on_bad_input="skip")
    w, ids = nk.quantize(logits[:, :64], "q8_0"), device.array(np.arange(99))
    x = device.array(LOGITS[:, :64])

    def step(n):
        nk.sample(logits[:n], temperature=1 / n, top_k=n, top_p=1 / n, seed=n, offset=n)
        nk.sampling.apply_penalties(logits[0], ids[:n], repetition=1 + 1 / n)
        nk.quantized_linear(x[:n], w)
        cache.lookup(ids[:n], device.array([0, n]))

    settle(device, lambda: step(9))
    contexts.clear()
    for n in (10, 11, 12):
        step(n)
    assert not contexts


def result_or_error(function, *args, **keywords):
    try:
        return function(*args, **keywords).tolist()
    except (TypeError, ValueError, IndexError) as error:
        return repr(error)


numbers = st.sampled_from([0, 1, -1, 3, 0.5, 1.5, -0.5, 1e300, np.nan, 2**63, 2**64, True, None])
numbers |= st.sampled_from([np.float32(0.5), np.float16(2), np.int8(3), np.uint64(2**63), "1"])


@given(data=st.data())
def test_samples_and_errors_agree_as_arguments_change(device, data):
    logits, base = device.array(LOGITS), {"temperature": 0.9, "top_k": 9, "top_p": 0.9, "seed": 1}
    for _ in range(20):
        rows = data.draw(st.integers(0, 4))
        values = logits[: rows * 2 : 2] if data.draw(st.booleans()) else logits[:rows]
        name = data.draw(st.sampled_from([*base, "min_p", "offset"]))
        value = data.draw(numbers | st.lists(numbers, max_size=4))
        if data.draw(st.booleans()):
            value = device.array(np.ones(data.draw(st.integers(0, 4)), np.int32))
        if name != "seed" or value is not None:
            settings = base | {name: value}
            expected = result_or_error(nk.sample.__wrapped__, values, **settings)
            assert result_or_error(nk.sample, values, **settings) == expected


@given(tokens=st.lists(st.integers(0, 70), min_size=5, max_size=10))
def test_products_agree_as_the_batch_changes(device, tokens):
    rng = np.random.default_rng(0)
    w = nk.quantize(device.array(rng.standard_normal((50, 512))), "q4_k")
    x = device.array(rng.standard_normal((70, 512), np.float32))
    for count in tokens:
        expected = nk.quantized_linear.__wrapped__(x[:count], w).tolist()
        assert nk.quantized_linear(x[:count], w).tolist() == expected


def test_a_plan_notices_bad_values_and_overlap(device):
    cache = nk.EmbeddingCache([numbered_table(9, 4)], device=device.name)
    settle(device, lambda: cache.lookup(device.array([1, 2]), device.array([0, 2])))
    with pytest.raises(IndexError, match=r"indices\[1\] is 9"):
        cache.lookup(device.array([1, 9]), device.array([0, 2]))
    logits, rows = device.array(np.eye(5000, 2)[::-1]), device.array([0] * 5001, "i")
    rows[:] = 4998
    settle(device, lambda: nk.sample(logits, temperature=0, indices=rows[:-1], out=rows[1:].copy()))
    assert nk.sample(logits, temperature=0, indices=rows[:-1], out=rows[1:]).tolist() == [1] * 5000


def test_unseeded_draws_change_under_a_plan(device):
    logits = device.array(np.zeros(50_000, np.float32))
    assert len({int(nk.sample(logits)) for _ in range(20)}) > 15


def test_plans_keep_no_argument_or_owner_alive():
    x, w = np.ones((1, 32), np.float32), nk.quantize(np.ones((4, 32)), "q8_0")
    cache = nk.EmbeddingCache([numbered_table(9, 4)])
    gc.disable()
    try:
        for _ in range(3):
            nk.quantized_linear(x, w), nk.sample(x), cache.lookup([1], [0, 1])
        references = [weakref.ref(some) for some in (x, w, cache, cache._storage)]
        del x, w, cache
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


def test_torch_compile_runs_a_call_that_has_no_operator_between_its_graphs(device, torch):
    generator = np.random.default_rng(0)

    def step(probs):
        return nk.sampling.sampling_from_probs(2 * probs, generator=generator) + 1

    compiled = torch.compile(step, backend="eager")
    with torch.inference_mode():
        for rows in (2, 3, 4):
            assert compiled(torch.eye(rows, 32, device=device.name)).tolist() == [1, 2, 3, 4][:rows]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["to_sparse", "to_sparse_csr", "to_mkldnn"])
def test_a_plan_refuses_tensors_that_are_not_dense(torch, layout):
    for rows in (LOGITS, LOGITS[:0]):
        for _ in range(3):
            nk.sampling.softmax(torch.tensor(rows))
        with pytest.raises(TypeError, match="expected a dense one"):
            nk.sampling.softmax(getattr(torch.tensor(rows), layout)())
