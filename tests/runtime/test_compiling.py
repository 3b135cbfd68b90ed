import gc
import weakref

import numba
import pytest
from numba.core.types.functions import BaseFunction

from numbakern.cache.cuda_find import begin_call
from numbakern.runtime.compiling import compiling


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
    type_call = BaseFunction.get_call_type
    with pytest.raises(numba.TypingError), compiling():
        numba.njit("void(int64)")(lambda number: number + "text")
    assert (gc.isenabled(), BaseFunction.get_call_type) == (collects, type_call)


def test_one_function_keeps_its_meaning_for_each_type_and_constant():
    def mixed(whole, real):
        pair = whole, real
        return pair[0] // 2, pair[1] // 2, whole**2, real**-1, whole // 2, pair[0]

    with compiling():
        compiled = numba.njit(mixed)
        assert repr(compiled(7, 4.0)) == "(3, 2.0, 49, 0.25, 3, 7)"
