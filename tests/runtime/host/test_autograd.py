"""No gradient is dropped or left stale without an error."""

import numpy as np
import pytest

import numbakern as nk
from tests.api.calls import CHANGED, NAMES, call_named, converted, outcome

REFUSAL = "computes no gradients"
#: tests/torch checks the gradients of these.
DIFFERENTIABLE = ("quantized_linear", "expert_linear", "moe")


# A matrix is no tensor: like `detach`, making one ends the history.
@pytest.mark.parametrize("name", [name for name in NAMES if name != "quantize"])
def test_inputs_with_gradients_work_and_backward_is_refused(device, torch, name):
    function, arguments = call_named(name, device)

    def tensors():
        return converted(arguments, lambda array: torch.tensor(array.copy(), device=device.name))

    expected = outcome(function, tensors())
    for key, value in tensors().items():
        if torch.is_tensor(value) and value.is_floating_point():
            given = tensors() | {key: value.requires_grad_()}
            assert outcome(function, given) == expected
            results = () if name in DIFFERENTIABLE else function(**given)
            for result in results if isinstance(results, tuple) else [results]:
                if torch.is_tensor(result) and result.is_floating_point():
                    with pytest.raises(RuntimeError, match=REFUSAL):
                        (result.sum() + value.sum()).backward()


def test_a_plan_made_without_gradients_does_not_serve_a_call_with_them(device, torch):
    x = torch.ones(1, 4, device=device.name, requires_grad=True)
    for _ in range(300):
        with torch.no_grad():
            assert not nk.sampling.softmax(x).requires_grad
        assert not nk.sampling.softmax(x.detach()).requires_grad
        assert nk.sampling.softmax(x).requires_grad


def test_out_invalidates_what_autograd_saved_of_it(device, torch):
    for _ in range(300):  # with and without a plan
        out = torch.ones(1, 4, device=device.name)
        product = (torch.ones_like(out, requires_grad=True) * out).sum()
        nk.sampling.softmax(torch.ones_like(out), out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.backward()


@pytest.mark.parametrize("name", ["lru_cache_populate_byte", "chain_speculative_sampling"])
def test_state_arrays_count_as_changed(device, torch, name):
    function, arguments = call_named(name, device)
    given = converted(arguments, lambda array: torch.tensor(array.copy(), device=device.name))
    function(**given)
    assert all(given[key]._version for key in CHANGED & {*given})


@pytest.mark.parametrize("part", ["whole", "view", "unbound"])
def test_an_overwritten_tensor_loses_its_history(device, torch, part):
    leaf = torch.ones(2, 4, device=device.name, requires_grad=True)
    logits = 2 * leaf
    out = {"whole": logits, "view": logits[1], "unbound": logits.unbind()[1]}[part]
    assert nk.sampling.softmax(torch.zeros_like(out), out=out) is out
    assert logits[1].tolist() == [0.25] * 4
    with pytest.raises(RuntimeError, match=REFUSAL):
        logits.sum().backward()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_out_comes_to_depend_on_the_inputs(torch, needs_gradient):
    out = torch.zeros(4, requires_grad=needs_gradient)
    nk.sampling.softmax(torch.ones(4, requires_grad=True), out=out)
    with pytest.raises(RuntimeError, match=REFUSAL):
        out.sum().backward()


def test_inference_tensors_are_written(torch):
    with torch.inference_mode():
        out = torch.zeros(4)
        assert np.allclose(nk.sampling.softmax(torch.ones(4), out=out), 0.25)
