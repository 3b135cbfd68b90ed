import gc
import weakref

import numba
import numpy as np
import pytest
from numba.core.compiler_machinery import PassManager
from numba.core.postproc import PostProcessor
from numba.core.types.functions import BaseFunction
from numbakern.runtime.compiling import compiling
from numbakern.runtime.lean_pipeline import IDLE_PASSES, lean_pipeline

from numbakern.cache.cuda_find import begin_call


@pytest.fixture
def collector():
    """It never runs by itself, so that chance frees nothing."""
    before = gc.get_threshold()
    gc.set_threshold(10**9)
    yield
    gc.set_threshold(*before)
    gc.enable()


@pytest.mark.compiles_cuda
def test_compiling_keeps_nothing_of_its_callers(collector):
    def first_call():
        owned = set()
        begin_call.ptx((9, 0))
        return weakref.ref(owned)

    assert first_call()() is None


@pytest.mark.parametrize("collects", [True, False])
def test_a_failure_leaves_the_collector_and_numba_as_they_were(collector, collects):
    (gc.enable if collects else gc.disable)()
    before = BaseFunction.get_call_type, PassManager._runPass, PostProcessor.run
    with pytest.raises(numba.TypingError), compiling(), lean_pipeline("numba.core"):
        numba.njit("void(int64)")(lambda number: number + "text")
    assert gc.isenabled() == collects
    assert (BaseFunction.get_call_type, PassManager._runPass, PostProcessor.run) == before


def passes_and_dels(module):
    def double(number):
        return 2 * number

    double.__module__ = module
    with compiling(), lean_pipeline("numba.core"):
        compiled = numba.njit("int64(int64)")(double)
    assert compiled(21) == 42
    (result,) = compiled.overloads.values()
    passes = {name.partition("_")[2] for name in result.metadata["pipeline_times"]["nopython"]}
    return passes, "del number" in str(result.type_annotation)


def test_only_our_functions_skip_work():
    ours, ours_has_dels = passes_and_dels(compiling.__module__)
    others, others_has_dels = passes_and_dels(__name__)
    assert others - ours == IDLE_PASSES
    assert (ours_has_dels, others_has_dels) == (False, True)


def test_other_functions_keep_what_kernels_do_without():
    def squares(count):
        def square(values):
            return values * values

        yield np.arange(count)
        yield square(np.arange(count))

    with compiling(), lean_pipeline("numba.core"):
        assert [list(part) for part in numba.njit(squares)(3)] == [[0, 1, 2], [0, 1, 4]]


def test_one_function_keeps_its_meaning_for_each_type_and_constant():
    def mixed(whole, real):
        pair = whole, real
        return pair[0] // 2, pair[1] // 2, whole**2, real**-1, whole // 2, pair[0]

    with compiling():
        compiled = numba.njit(mixed)
        assert repr(compiled(7, 4.0)) == "(3, 2.0, 49, 0.25, 3, 7)"
