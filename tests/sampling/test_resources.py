"""Every sampling function replays in a graph, and needs little memory beyond its results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from numbakern import sampling
from tests.sampling.memory import usual_peak

ROWS, VOCABULARY = 64, 20_000
#: Each takes rows, and an array with an int64 step and one with a float in (0, 1) for each row.
#: None may compute an argument: that array would be freed while a graph still reads it.
CALLS = {
    "sample": lambda rows, steps, shares: sampling.sample(
        rows, temperature=shares, top_k=steps, top_p=shares, seed=steps, offset=steps
    ),
    "top_p_sampling": lambda rows, steps, shares: sampling.top_p_sampling_from_probs(
        rows, 0.9, seed=1, offset=steps[:1], return_valid=True
    ),
    "speculative": lambda rows, steps, shares: sampling.chain_speculative_sampling(
        rows[:16, None], steps[:16, None], rows[16:48].reshape(16, 2, -1), seed=steps[:16]
    ),
    "step": lambda rows, steps, shares: sampling.sample_with_log_probs(
        rows[:, :-7],
        3,
        top_k=steps,
        penalties=sampling.Penalties(steps[:, None], presence=shares),
        seed=steps,
    ),
    "drafts": lambda rows, steps, shares: sampling.verify_drafts(
        rows[:32].reshape(16, 2, -1), steps[:16, None], rows[32:48, None], seed=steps[:16]
    ),
    "softmax": lambda rows, steps, shares: sampling.softmax(rows, shares),
    "mask": lambda rows, steps, shares: sampling.top_k_mask_logits(rows, steps),
    "renorm": lambda rows, steps, shares: sampling.top_p_renorm_probs(rows, shares),
    "top_k": lambda rows, steps, shares: sampling.top_k(rows, 5000),
    "top_log_probs": lambda rows, steps, shares: sampling.top_log_probs(rows, 5, shares),
    "penalties": lambda rows, steps, shares: sampling.apply_penalties(
        rows, steps[:, None], presence=shares
    ),
    "multinomial": lambda rows, steps, shares: sampling.multinomial_from_uniform(rows, shares),
    "sample_index": lambda rows, steps, shares: sampling.get_sample_index(rows, rows[:, 0]),
}


def inputs(device, seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((ROWS, VOCABULARY), np.float32) / VOCABULARY
    return [device.array(a) for a in (rows, rng.integers(2000, size=ROWS), rng.random(ROWS, "f"))]


def results_of(name, arguments):
    results = CALLS[name](*arguments)
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("name", CALLS)
def test_a_graph_reads_its_arrays_anew_at_each_replay(cuda, name):
    cupy, arguments = cuda.xp, inputs(cuda, 0)
    expected = {seed: [a.get() for a in results_of(name, inputs(cuda, seed))] for seed in (1, 2)}
    assert not np.array_equal(expected[1][0], expected[2][0])
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        results = results_of(name, arguments)
        graph = stream.end_capture()
        for seed in (1, 2):
            for array, new in zip(arguments, inputs(cuda, seed), strict=True):
                array[...] = new
            graph.launch()
            for found, wanted in zip(results, expected[seed], strict=True):
                assert_array_equal(found.get(), wanted)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"generator": np.random.default_rng()}, {"seed": 1, "check_nan": True}],
    ids=len,
)
def test_capture_refuses_what_would_freeze_or_wait(cuda, keywords):
    probs = cuda.xp.ones((1, 4), np.float32)
    with cuda.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(ValueError, match="during graph capture"):
            sampling.sampling_from_probs(probs, **keywords)
        stream.end_capture()


@pytest.mark.parametrize("name", CALLS)
def test_scratch_is_under_a_tenth_of_the_input(device, name, monkeypatch):
    arguments = inputs(device, 0)
    for _ in range(3):  # which compiles, and makes a plan
        results = results_of(name, arguments)
    if device.name == "cpu":
        peak = usual_peak(lambda: results_of(name, arguments))
    else:
        monkeypatch.setattr("numbakern.runtime.host.cuda.scratch.STREAM_BYTES", 0)
        pool = device.xp.cuda.MemoryPool()
        with device.xp.cuda.using_allocator(pool.malloc):
            results = results_of(name, arguments)
        peak = pool.total_bytes()
    assert 0 < peak - sum(result.nbytes for result in results) + 1 < arguments[0].nbytes / 10
