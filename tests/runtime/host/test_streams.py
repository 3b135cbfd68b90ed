"""GPU calls go on the caller's stream, wait for nothing, and replay in graphs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbakern as nk
from tests.linear.reference import random_weights
from tests.sanitized import unless_sanitized


@pytest.fixture
def pipeline(cuda):
    """``run(ids, offsets)`` chains all three families, each reading what the last one wrote."""
    rng = np.random.default_rng(0)
    table = nk.EmbeddingTable.from_float(rng.standard_normal((5000, 256)), "int8")
    cache = nk.EmbeddingCache([table], device="cuda", load_factor=0.02, on_bad_input="skip")
    w = nk.QuantizedMatrix(random_weights("q4_k", 5000, 256, rng), "q4_k").to("cuda")

    def run(ids, offsets):
        for step in range(3):
            logits = nk.quantized_linear(cache.lookup(ids, offsets), w)
            ids = nk.sample(logits, temperature=30.0, top_k=500, seed=1, offset=step)
        return ids

    return run


def inputs(cuda, start):
    return cuda.array(np.arange(start, start + 64), np.int32), cuda.array(np.arange(65))


@unless_sanitized("keeping the GPU busy takes minutes")
def test_calls_queue_on_the_current_stream_without_waiting(cuda, pipeline):
    cupy, (ids, offsets), (later_ids, _) = cuda.xp, inputs(cuda, 0), inputs(cuda, 100)
    expected = pipeline(later_ids, offsets).tolist()
    busy = cupy.zeros(2**28, np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        # The first round fills this stream's memory pool and loads CuPy's kernels.
        for _ in range(2):
            cupy.cuda.Device().synchronize()
            ids.fill(0)
            for _ in range(300):
                busy += 1
            ids[:] = later_ids
            found = pipeline(ids, offsets)
            was_still_busy = not stream.done
            assert found.tolist() == expected
            del found
        assert was_still_busy


def test_a_graph_replays_with_new_inputs_beside_ordinary_calls(cuda, pipeline):
    cupy, (ids, offsets) = cuda.xp, inputs(cuda, 0)
    expected = {start: pipeline(*inputs(cuda, start)).tolist() for start in (0, 100, 200)}
    for _ in range(3):  # later captures reuse the scratch of destroyed graphs
        pool = cupy.cuda.MemoryPool()  # holds the graph's intermediate results
        with cupy.cuda.Stream(non_blocking=True) as stream:
            with cupy.cuda.using_allocator(pool.malloc):
                stream.begin_capture()
                found = pipeline(ids, offsets)
                graph = stream.end_capture()
            for start in expected:
                ids[:] = inputs(cuda, start)[0]
                graph.launch()
                assert pipeline(*inputs(cuda, 0)).tolist() == expected[0]
                assert found.tolist() == expected[start]
        del graph
        gc.collect()


def test_a_torch_graph_replays(cuda, pipeline):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    ids, offsets = torch.arange(64, device="cuda"), torch.arange(65, device="cuda")
    expected, graph = pipeline(ids + 100, offsets).tolist(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = pipeline(ids, offsets)
    ids += 100
    graph.replay()
    assert found.tolist() == expected


def test_what_would_freeze_in_a_graph_is_refused(cuda):
    logits = cuda.xp.zeros((2, 4), np.float32)
    with cuda.xp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            with pytest.raises(ValueError, match="seed is None during graph capture"):
                nk.sample(logits)
            with pytest.raises(ValueError, match="top_k is a list during graph capture"):
                nk.sample(logits, top_k=[1, 2], seed=0)
        finally:
            stream.end_capture()


def test_threads_on_their_own_streams(cuda, pipeline):
    def work(start):
        with cuda.xp.cuda.Stream(non_blocking=True):
            return pipeline(*inputs(cuda, start)).tolist()

    starts = list(range(0, 4000, 50))
    expected = [work(start) for start in starts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, starts)) == expected
