"""Numba's pipeline without the work that kernels never need, to shorten first calls.

Kernels and helpers use no arrays, generators, inner functions, `with` or `raise`. Nothing in them
is reference-counted either, so no pass has to know where a variable dies.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from numbakern.runtime.compiling import replaced

IDLE_PASSES = {
    "LiteralPropagation",
    "Rewrite dynamic raises",
    "find_literally",
    "inline_closure_likes",
    "inline_inlinables",
    "inline_overloads",
    "literal_unroll",
    "make_function_op_code_to_jit_function",
    "nopython_rewrites",
    "rewrite_semantic_constants",
    "with_lifting",
}


def _is_ours(function_id: Any) -> bool:
    """Numba's own functions keep every pass: it reuses them for the program's other code."""
    return function_id.modname.startswith("numbakern.")


@contextlib.contextmanager
def lean_pipeline(core: str) -> Iterator[None]:
    """`core` is the package of Numba's passes, or of numba-cuda's. Hold the compiler first."""
    manager_type = importlib.import_module(f"{core}.compiler_machinery").PassManager
    postproc = importlib.import_module(f"{core}.postproc")
    run_pass, post_process = manager_type._runPass, postproc.PostProcessor.run

    def run_unless_idle(manager: Any, index: int, step: Any, state: Any) -> None:
        if not (step.name() in IDLE_PASSES and _is_ours(state.func_id)):
            run_pass(manager, index, step, state)

    def leave_lifetimes_out(processor: Any, *args: Any, **keywords: Any) -> None:
        code = processor.func_ir
        if not _is_ours(code.func_id):
            return post_process(processor, *args, **keywords)
        code.blocks = postproc.transforms.canonicalize_cfg(code.blocks)
        code.variable_lifetime, code.generator_info = postproc.VariableLifetime(code.blocks), None

    with (
        replaced(manager_type, "_runPass", run_unless_idle),
        replaced(postproc.PostProcessor, "run", leave_lifetimes_out),
    ):
        yield
