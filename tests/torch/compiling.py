"""Compiling a function, and checking the operators that it runs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

#: For functions that use a matrix or stack which no graph has seen. Modules prepare theirs.
needs_torch_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")


def compiled(function, backend="aot_eager", **settings):
    """The function as one graph, and an object whose `frame_count` says how often it compiled."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, fullgraph=True, backend=counter, **settings), counter


class OperatorCalls(TorchDispatchMode):
    """Records the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "numbakern":
            self.calls.setdefault(operator.name().removeprefix("numbakern::"), (operator, args))
        return operator(*args, **(kwargs or {}))


def recording_backend(calls):
    """For `torch.compile`: appends each of our operators, with its real arguments, to `calls`."""

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "numbakern":
                calls.append((target, args))
            return super().call_function(target, args, kwargs)

    return lambda graph, _: Recorder(graph).run
