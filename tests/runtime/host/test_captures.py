"""Nothing that we do ends someone else's graph capture."""

import gc
import threading

import numpy as np
import pytest

import numbakern as nk
from tests.api.calls import NAMES, call_named, converted


def survives(cupy, action):
    """Whether a capture in the strictest mode, which is torch's default, still gives a graph."""
    count = cupy.zeros(8, np.float32)
    cupy.add(count, 1, out=count), cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            cupy.add(count, 1, out=count)
            action()
        finally:
            graph = stream.end_capture()
        graph.launch()
        return count.tolist() == [2] * 8


def in_a_thread(action):
    finished = []
    thread = threading.Thread(target=lambda: finished.append(action()))
    thread.start(), thread.join()
    assert finished


#: These make arrays of their own on the default stream, or read results back through CuPy.
OWN_STREAM = {"EmbeddingCache", "EmbeddingTable", "update"}
OWN_STREAM |= {"EmbeddingCache, pruned", "invalidate", "warm"}


@pytest.mark.parametrize("name", sorted({*NAMES} - OWN_STREAM))
def test_another_thread_makes_calls(cuda, name):
    function, arguments = call_named(name, cuda)
    given = converted(arguments, cuda.array)
    function(**given)

    def calls():
        with cuda.own_stream():  # which has no scratch memory and no pool yet
            return [function(**given) for _ in range(4)]

    assert survives(cuda.xp, lambda: in_a_thread(calls))


def cache_of(rows, **options):
    table = nk.EmbeddingTable.from_float(np.ones((rows, 64)), "fp32")
    return nk.EmbeddingCache([table], device="cuda", **options)


def test_another_thread_makes_updates_and_drops_a_cache(cuda):
    def life_of_a_cache():
        with cuda.own_stream():
            cache = cache_of(10_000)
            cache.lookup([1], [0, 1]), cache.update(0, [1], np.zeros((1, 64)))
            cache.invalidate(0, [1]), cache.warm([[1, 8]])
            cache_of(10_000, index_remapping=[[-1, 8, 0]]).lookup([1], [0, 1])
            return cache.stats()

    life_of_a_cache()
    assert survives(cuda.xp, lambda: in_a_thread(life_of_a_cache))


@pytest.mark.parametrize("elsewhere", [False, True])
def test_objects_are_released(cuda, elsewhere):
    w = nk.quantize(np.ones((64, 64)), "f32").to("cuda")
    with cuda.own_stream():
        nk.dequantize(w)
    held = [cache_of(100), cache_of(10_000), nk.cache.pinned_empty(1000), w]
    del w

    def release():
        return held.clear(), gc.collect()

    assert survives(cuda.xp, (lambda: in_a_thread(release)) if elsewhere else release)


def test_a_call_on_the_default_stream_is_refused_while_that_would_join_a_capture(cuda):
    logits = cuda.xp.zeros((1, 4), np.float32)
    nk.sample(logits, seed=0)
    stream = cuda.xp.cuda.Stream()
    stream.begin_capture()
    try:
        with pytest.raises(RuntimeError, match="STREAM_CAPTURE_IMPLICIT"):
            nk.sample(logits, seed=0)
    finally:
        stream.end_capture()
