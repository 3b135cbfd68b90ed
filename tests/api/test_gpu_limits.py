"""Launches of very many blocks, and streams that have only a part of the GPU."""

import numpy as np
import pytest

import numbakern as nk
from numbakern import sampling
from tests.sanitized import unless_sanitized

pytestmark = unless_sanitized("this many blocks take hours")
#: A float32 holds every integer only up to 2**24.
MANY = 2**24 + 2**21 + 1


@pytest.mark.parametrize("settings", [{}, {"top_k": 5}, {"top_p": 0.9}], ids=str)
def test_millions_of_draws_from_a_long_row(cuda, settings):
    logits, rows = cuda.xp.zeros((2, 128_256), np.float32), cuda.xp.arange(2_200_000) % 2
    logits[0, 77] = logits[1, 78] = 99
    assert (nk.sample(logits, indices=rows, seed=1, **settings) == 77 + rows).all()


def test_millions_of_short_rows(cuda):
    xp, rows = cuda.xp, cuda.xp.arange(MANY)
    best = (rows % 3).astype(np.int32)
    probs = (best[:, None] == xp.arange(3)).astype(np.float32)
    logits = 200 * probs
    assert (nk.sample(logits, seed=1) == best).all()
    assert (sampling.softmax(logits) == probs).all()
    assert (sampling.top_k_renorm_probs(probs, 1) == probs).all()
    assert (sampling.top_k(logits, 1)[1][:, 0] == best).all()
    assert (sampling.log_probs(logits, best) == 0).all()
    uniforms = xp.full(MANY, 0.5, np.float32)
    assert (sampling.multinomial_from_uniform(probs, uniforms) == best).all()
    assert (sampling.get_sample_index(probs.cumsum(axis=1), uniforms) == best).all()
    assert not sampling.apply_penalties(logits, best[:, None], presence=200.0).any()
    chains = probs[:, None], best[:, None], probs[:, None].repeat(2, 1)
    assert (sampling.chain_speculative_sampling(*chains, seed=1)[0] == best[:, None]).all()


def test_millions_of_bags_rows_and_tokens(cuda):
    xp, values = cuda.xp, np.arange(7, dtype=np.float32)[:, None]
    numbers = xp.arange(4 * MANY) % 7
    cache = nk.EmbeddingCache([nk.EmbeddingTable.from_float(values, "fp32")], device="cuda")
    assert (cache.lookup(numbers, xp.arange(4 * MANY + 1))[:, 0] == numbers).all()
    w, x = nk.quantize(cuda.array(values), "f32"), numbers[:MANY, None].astype(np.float32)
    assert (nk.dequantize(w, numbers)[:, 0] == numbers).all()
    assert (nk.quantized_linear(x, w)[:, 2:3] == 2 * x).all()
    tall = nk.QuantizedMatrix(x.view(np.uint8), "f32")
    assert (nk.quantized_linear(xp.ones(1, np.float32), tall) == x[:, 0]).all()


def test_the_longest_row(cuda):
    logits = cuda.xp.zeros(2**24, np.float32)
    logits[-1] = 99
    for settings in ({}, {"top_k": 5}, {"top_k": 5000}, {"top_p": 0.5}):
        assert nk.sample(logits, seed=1, **settings) == 2**24 - 1
    assert sampling.softmax(logits)[-1] == 1 and sampling.top_k(logits, 2)[1][0] == 2**24 - 1


def test_a_green_contexts_stream_gets_clusters_that_fit(cuda):
    from cuda.bindings import driver as cu

    logits = cuda.array(np.random.default_rng(0).standard_normal((1, 128_256)), np.float32)

    w, x = nk.quantize(cuda.xp.ones((512, 8192)), "q8_0"), logits[0, : 8 * 8192].reshape(8, -1)

    def results():
        """The product's blocks wait for each other, and are more than that context holds."""
        drawn, product = nk.sample(logits, seed=1, top_p=0.9), nk.quantized_linear(x, w)
        return drawn.tolist(), sampling.softmax(logits).tolist(), product.tolist()

    expected = [results() for _ in range(9)]
    everything = cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)[1]
    part = cu.cuDevSmResourceSplitByCount(1, everything, 0, 16)[1][:1]
    green = cu.cuGreenCtxCreate(cu.cuDevResourceGenerateDesc(part, 1)[1], 0, 1)[1]
    with cuda.xp.cuda.Stream.from_external(cu.cuGreenCtxStreamCreate(green, 1, 0)[1]):
        assert [results() for _ in range(9)] == expected


def test_no_call_needs_the_drivers_memory_pools(cuda, monkeypatch):
    """A vGPU may have none."""
    from cuda.bindings import driver as cu

    for name in ("cuMemPoolCreate", "cuMemAllocAsync", "cuMemAllocFromPoolAsync"):
        monkeypatch.delattr(cu, name)
    w = nk.quantize(np.ones((8, 4096)), "f16").to("cuda")
    with cuda.own_stream():
        for tokens in (1, 2000):  # whose scratch stays with the stream, and is too large to
            assert (nk.quantized_linear(cuda.xp.ones((tokens, 4096), "f"), w) == 4096).all()
