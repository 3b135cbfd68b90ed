"""A Numba pipeline for helpers, which only ever run inlined in a kernel.

Numba would also turn each helper, with all that it calls, into machine code that nothing runs.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _OnlyForLinking(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Numba builds a list of passes for each function, even one that is only declared."""
        module.data_layout = self._codegen._data_layout
        defined = [function for function in module.functions if not function.is_declaration]
        super()._optimize_functions(SimpleNamespace(functions=defined))

    def _finalize_final_module(self) -> None:
        self._finalized = True
        self._codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no code to give one

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


class HelperCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *others: Any) -> None:
        super().__init__(typing, target, _OnlyForLinking(target.codegen(), "helper"), *others)
