"""Memory that a queued kernel uses is neither reused nor rewritten before the kernel has run."""

from types import SimpleNamespace

import numpy as np
import pytest

import numbakern as nk
from tests.sanitized import unless_sanitized

pytestmark = unless_sanitized("keeping the GPU busy takes minutes")
DELAY = """extern "C" __global__ void delay(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;);
}"""


class Streams:
    """Arrays belong to `theirs`, and our calls are queued on `ours`, behind a delay."""

    def __init__(self, cupy):
        self.cupy, self._delay = cupy, cupy.RawKernel(DELAY, "delay")
        self.theirs, self.ours = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        self.w = self.matrix()

    def matrix(self):
        return nk.quantize(np.ones((64, 64)), "f32").to("cuda")

    def full(self, value, shape=(1, 64)):
        with self.theirs:
            return self.cupy.full(shape, value, np.float32)

    def warm_up(self, w):
        """Loading a kernel or allocating would wait for the delay."""
        x = self.full(1)
        x.copy().fill(2), self.cupy.cuda.Device().synchronize()
        with self.ours:
            for _ in range(4):
                nk.quantized_linear(x, w)

    def late_product(self, x, w, **options):
        self.cupy.cuda.Device().synchronize()
        with self.ours:
            self._delay((1,), (1,), (np.int64(100_000_000),))
            return nk.quantized_linear(x, w, **options)

    def first(self, result):
        self.cupy.cuda.Device().synchronize()
        return float(result[0, 0])

    def foreign(self, array, protocol):
        theirs = self.theirs

        if protocol != "dlpack":
            stream = theirs.ptr if protocol == "stream" else None
            interface = {**array.__cuda_array_interface__, "stream": stream}
            return SimpleNamespace(owner=array, __cuda_array_interface__=interface)

        class Dlpack:
            __dlpack_device__ = array.__dlpack_device__

            def __dlpack__(self, **options):
                with theirs:
                    return array.__dlpack__(**options)

        return Dlpack()


@pytest.fixture
def streams(cuda):
    streams = Streams(cuda.xp)
    streams.warm_up(streams.w)
    return streams


protocols = pytest.mark.parametrize("protocol", ["stream", "no stream", "dlpack"])


@protocols
def test_a_producer_writes_after_our_read(streams, protocol):
    x = streams.full(1)
    result = streams.late_product(streams.foreign(x, protocol), streams.w)
    with streams.theirs:
        x.fill(2)
    assert streams.first(result) == 64


@protocols
def test_a_producer_reads_after_our_write(streams, protocol):
    out = streams.full(0)
    streams.late_product(x := streams.full(1), streams.w, out=streams.foreign(out, protocol))
    with streams.theirs:
        assert streams.first(out.copy()) == x.size


def test_an_array_that_names_its_stream_is_not_waited_for(streams):
    streams.late_product(streams.foreign(streams.full(1), "stream"), streams.w)
    assert not streams.ours.done


def test_a_dlpack_temporary_is_not_reused_too_early(streams):
    class Temporary:
        def __init__(self):
            self.array = streams.full(1)
            self.__dlpack_device__ = self.array.__dlpack_device__

        def __dlpack__(self, **options):
            with streams.theirs:
                return self.array.__dlpack__(**options)

    result = streams.late_product(Temporary(), streams.w)
    others = [streams.full(2) for _ in range(16)]
    assert streams.first(result) == others[0].size


@pytest.mark.parametrize("has_a_plan", [False, True])
def test_a_matrix_is_dropped_with_a_call_queued(streams, has_a_plan):
    x, w = streams.full(1), streams.matrix()
    if has_a_plan:
        streams.warm_up(w)
    streams.cupy.zeros(64 * 64, np.float32)
    result = streams.late_product(x, w)
    assert not streams.ours.done
    del w
    others = [streams.cupy.zeros(64 * 64, np.float32) for _ in range(16)]
    assert streams.first(result) == 64 and others


def test_a_matrix_is_dropped_with_its_repack_queued(streams):
    x = streams.full(1)
    w = nk.QuantizedMatrix(streams.full(1, (64, 64)).view(np.uint8), "f32")
    result = streams.late_product(x, w)
    del w
    others = [streams.full(0, (64, 64)) for _ in range(16)]
    assert streams.first(result) == 64 and others


def test_a_tensor_beside_cupy_arrays_is_ordered_with_torchs_stream(streams, torch):
    with torch.cuda.stream(torch.cuda.Stream()):
        bias = torch.zeros(64, device="cuda")
        bias.fill_(1)
        result = streams.late_product(x := streams.full(1), streams.w, bias=bias)
        bias.fill_(5)
    assert streams.first(result) == x.size + 1
