import gc
import weakref

import numba
import numpy as np
import pytest
from numba.core.compiler_machinery import PassManager
from numba.core.postproc import PostProcessor
from numba.core.types.functions import BaseFunction

from numbakern.runtime import numba_compat
from numbakern.runtime.host.cuda.copying import copy_elements
from numbakern.runtime.jit.compiling import compiling
from tests.runtime.subprocesses import run_code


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
        copy_elements.ptx((9, 0))
        return weakref.ref(owned)

    assert first_call()() is None


@pytest.mark.parametrize("collects", [True, False])
def test_a_failure_leaves_the_collector_and_numba_as_they_were(collector, collects):
    (gc.enable if collects else gc.disable)()
    before = BaseFunction.get_call_type, PassManager._runPass, PostProcessor.run
    with pytest.raises(numba.TypingError), compiling(for_cuda=False):
        numba.njit("void(int64)")(lambda number: number + "text")
    assert (gc.isenabled(), gc.get_threshold()[0]) == (collects, 10**9)
    assert (BaseFunction.get_call_type, PassManager._runPass, PostProcessor.run) == before


def passes_and_dels(module):
    def double(number):
        return 2 * number

    double.__module__ = module
    with compiling(for_cuda=False):
        compiled = numba.njit("int64(int64)")(double)
    assert compiled(21) == 42
    (result,) = compiled.overloads.values()
    passes = {name.partition("_")[2] for name in result.metadata["pipeline_times"]["nopython"]}
    return passes, "del number" in str(result.type_annotation)


def test_only_our_functions_skip_work():
    ours, ours_has_dels = passes_and_dels(compiling.__module__)
    others, others_has_dels = passes_and_dels(__name__)
    assert others - ours == numba_compat.IDLE_PASSES
    assert (ours_has_dels, others_has_dels) == (False, True)


def test_an_untested_release_gets_no_shortcuts(monkeypatch):
    monkeypatch.setitem(numba_compat.TESTED, "numba", "0.1.")
    assert passes_and_dels(compiling.__module__) == passes_and_dels(__name__)
    assert "pipeline_class" not in numba_compat.device_function_options()


def test_kernels_compile_without_the_shortcuts(tmp_path):
    printed = run_code(
        """
        import numba
        numba.__version__ = "0.999.0"
        import numpy as np, numbakern as nk
        print(nk.quantized_linear(np.ones(2, "f"), nk.quantize(np.float32([[2, 3]]), "f32")))
        """,
        NUMBAKERN_CACHE_DIR=tmp_path,
    )
    assert printed == "[5.]"


def test_disabling_the_jit_is_explained():
    printed = run_code(
        """
        import numpy as np, numbakern as nk
        try:
            nk.sample(np.zeros(3, "f"))
        except RuntimeError as error:
            print(error)
        """,
        NUMBA_DISABLE_JIT=1,
    )
    assert printed.startswith("NUMBA_DISABLE_JIT is set; expected")


def test_other_functions_keep_what_kernels_do_without():
    def squares(count):
        def square(values):
            return values * values

        yield np.arange(count)
        yield square(np.arange(count))

    with compiling(for_cuda=False):
        assert [list(part) for part in numba.njit(squares)(3)] == [[0, 1, 2], [0, 1, 4]]


def test_one_function_keeps_its_meaning_for_each_type_and_constant():
    def mixed(whole, real):
        pair = whole, real
        return pair[0] // 2, pair[1] // 2, whole**2, real**-1, whole // 2, pair[0]

    with compiling(for_cuda=False):
        compiled = numba.njit(mixed)
        assert repr(compiled(7, 4.0)) == "(3, 2.0, 49, 0.25, 3, 7)"
