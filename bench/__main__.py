"""Choose a benchmark by the first argument. Without one of `_COMMANDS`, the kernels are timed."""

import importlib
import sys

import numbakern as nk
from bench.harness.case import WrongResultError

#: Only the chosen one is imported, so that `calls` also runs against other releases of numbakern.
_COMMANDS = {
    "calls": "bench.calls.command",
    "contention": "bench.contention",
    "generate": "bench.generate",
    "models": "bench.models.command",
}


def main(arguments: list[str]) -> None:
    module = "bench.kernels"
    if arguments and arguments[0] in _COMMANDS:
        module, arguments = _COMMANDS[arguments[0]], arguments[1:]
    try:
        importlib.import_module(module).main(arguments)
    except (WrongResultError, nk.CudaUnavailableError, ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
