"""The devices that tests run on, behind one small interface."""

import functools

import numpy as np

import numbakern as nk
from numbakern.runtime.dispatch import place_named


class Cpu:
    name, xp = "cpu", np

    def array(self, values, dtype=None):
        return np.array(values, dtype)

    def numpy(self, array):
        assert isinstance(array, np.ndarray)
        return array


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


@functools.cache
def why_no_gpu():
    try:
        place_named("cuda")
    except nk.CudaUnavailableError as error:
        return f"no usable GPU ({error.__cause__ or error})"[:120]
    return None
