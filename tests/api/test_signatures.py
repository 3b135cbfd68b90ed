"""The public names and signatures, which programs are written against.

signatures.txt may gain names and keywords, but a line that changes otherwise breaks a program.
"""

import inspect
from pathlib import Path

import numbakern as nk
from tests.api.calls import NAMES


def describe(name, value):
    if isinstance(value, type) and issubclass(value, Exception):
        yield f"{name}: {value.__base__.__name__}"
    elif callable(value):
        signature = inspect.signature(value)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        yield f"{name}{inspect.Signature(bare)}"
        ours = [base for base in getattr(value, "__mro__", ()) if "numbakern" in base.__module__]
        for member in sorted({member for base in ours for member in vars(base)}):
            if not member.startswith("_"):
                yield from describe(f"{name}.{member}", getattr(value, member))
    else:
        yield name


def public_lines():
    modules = {f"nk.{name}": getattr(nk, name) for name in ("sampling", "cache", "distributed")}
    return [
        line
        for prefix, module in {"nk": nk, **modules}.items()
        for name in sorted(module.__all__)
        for line in describe(f"{prefix}.{name}", getattr(module, name))
    ]


def test_the_public_interface_is_the_recorded_one():
    recorded = Path(__file__).with_name("signatures.txt").read_text(encoding="utf-8")
    assert public_lines() == recorded.splitlines()


def test_every_function_of_arrays_is_in_the_shared_tests():
    names = {name for name in nk.__all__ if inspect.isfunction(getattr(nk, name))}
    of_files = {name for name in names if name.startswith(("load_", "save_"))}
    assert names - set(NAMES) - of_files == {"get_num_threads", "set_num_threads"}
