"""The devices that tests run on, behind one small interface."""

import contextlib
import functools
import mmap

import numpy as np

import numbakern as nk
from numbakern.runtime.host.dispatch import context_on


class Cpu:
    name, xp = "cpu", np

    def array(self, values, dtype=None):
        return np.array(values, dtype)

    def numpy(self, array):
        assert isinstance(array, np.ndarray)
        return array

    def own_stream(self):
        return contextlib.nullcontext()


class Cuda:
    name = "cuda"

    def __init__(self):
        import cupy

        self.xp = cupy

    def array(self, values, dtype=None):
        return self.xp.asarray(np.array(values, dtype))

    def numpy(self, array):
        assert isinstance(array, self.xp.ndarray)
        return array.get()

    def own_stream(self):
        return self.xp.cuda.Stream(non_blocking=True)


def spaced(device, array, step):
    """A copy that starts one element into its memory, with `step` elements from one to the next."""
    view = device.array(np.zeros(array.size * step + 1, array.dtype))[1::step].reshape(array.shape)
    view[...] = device.array(array)
    return view


def resident_bytes():
    """The process's host memory, on Linux."""
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


@functools.cache
def why_no_gpu():
    try:
        context_on("cuda")
    except nk.CudaUnavailableError as error:
        return f"no usable GPU ({error.__cause__ or error})"[:120]
    return None
