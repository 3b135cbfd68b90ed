"""Faults that users have reported in other samplers, each with its public thread."""

import numpy as np
import pytest

from numbakern import sampling

pytestmark = pytest.mark.kernels
INF, NAN = np.inf, np.nan


def test_a_nan_row_leaves_the_batch_alone(device):
    """https://github.com/flashinfer-ai/flashinfer/issues/2402"""
    probs = device.array([[NAN, NAN, NAN], [0, 0, 1]], np.float32)
    ids, valid = sampling.top_p_sampling_from_probs(probs, 0.9, return_valid=True)
    assert (ids.tolist(), valid.tolist()) == ([0, 2], [False, True])


def test_each_request_has_its_own_seed(device):
    """https://github.com/flashinfer-ai/flashinfer/issues/1104"""
    probs = device.xp.full((3, 1000), 1e-3, np.float32)
    seeds, offsets = device.array([7, 8, 7]), device.array([0, 0, 0])
    ids = sampling.sampling_from_probs(probs, seed=seeds, offset=offsets).tolist()
    assert ids[0] == ids[2] == sampling.sampling_from_probs(probs[:1], seed=7).tolist()[0] != ids[1]


def test_masking_ends_on_infinite_logits(device):
    """https://github.com/flashinfer-ai/flashinfer/issues/1049"""
    logits = device.array([[-INF, 2, -INF, 1]], np.float32)
    assert sampling.top_k_mask_logits(logits, 1).tolist() == [[-INF, 2, -INF, -INF]]
    assert sampling.top_k_mask_logits(logits, 3).tolist() == logits.tolist()


def test_padding_is_not_a_draft_token(device):
    """https://github.com/flashinfer-ai/flashinfer/issues/879"""
    draft = device.array([[[0, 1], [0, 0]]], np.float32)
    target = device.array([[[0, 1], [1, 0], [0, 1]]], np.float32)
    tokens, _, emitted = sampling.chain_speculative_sampling(draft, [[1, -1]], target)
    assert (tokens.tolist(), emitted.tolist()) == ([[1, 0, -1]], [1])


def test_a_greedy_row_shares_a_batch(device):
    """https://github.com/vllm-project/vllm/issues/22180"""
    logits = device.array([[1, -INF, 3], [0, -INF, 0]], np.float32)
    ids = sampling.sample(logits, temperature=[0, 1], indices=[[0] * 200, [1] * 200], seed=1)
    assert [set(row) for row in ids.tolist()] == [{2}, {0, 2}]


@pytest.mark.parametrize("min_p", [0, 0.01])
@pytest.mark.parametrize(("order", "support"), [("joint", {0, 1}), ("top_k_first", {0})])
def test_the_filter_order_holds_on_every_path(device, min_p, order, support):
    """https://github.com/sgl-project/sglang/pull/36173"""
    probs, rows = device.array([[0.4, 0.3, 0.2, 0.1]], np.float32), [0] * 200
    settings = {"top_k": 2, "top_p": 0.5, "indices": rows, "seed": 1}
    fused = sampling.sample(device.xp.log(probs), min_p=min_p, filter_order=order, **settings)
    named = sampling.top_k_top_p_sampling_from_probs(probs, filter_apply_order=order, **settings)
    assert set(fused.tolist()) == set(named.tolist()) == support


@pytest.mark.parametrize("eps", [0, 1e-6])
def test_a_token_of_zero_probability_is_never_drawn(device, eps):
    """https://github.com/pytorch/pytorch/issues/48841"""
    probs, uniforms = device.array([[0, 0.5, 0.5, 0]] * 2, np.float32), [0, 1 - 2.0**-24]
    assert sampling.multinomial_from_uniform(probs, uniforms, eps=eps).tolist() == [1, 2]
    assert sampling.get_sample_index(probs.cumsum(1), uniforms).tolist() == [1, 2]


def test_a_fully_masked_row_is_reported(device):
    """https://github.com/ggml-org/llama.cpp/pull/26651"""
    logits = device.array([[-INF, -INF, -INF], [-INF, 0, -INF]], np.float32)
    ids, valid = sampling.sampling_from_probs(sampling.softmax(logits), return_valid=True)
    assert (ids.tolist(), valid.tolist()) == ([0, 1], [False, True])
    assert sampling.sampling_from_logits(logits).tolist() == [0, 1]
    assert sampling.sample(logits).tolist() == [-1, 1]
