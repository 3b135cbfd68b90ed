"""TVM's two samplers, for uniforms that the caller supplies. Nothing is rescaled.

`uniform_sample` is ``(B,)`` or ``(B, 1)``, and gives the result its shape. Output b is drawn from
row ``sample_indices[b]``, or else from row b. A token of probability 0 is never returned: the next
positive one is, or else the last. A row with none, or an index out of range, gives -1.
"""

from __future__ import annotations

from typing import Any

from numbakern.runtime import lang as nl
from numbakern.runtime.dtypes import FLOATS, INT64, INTEGERS
from numbakern.runtime.host.buffer import Array, Buffer
from numbakern.runtime.host.checks import check_ndim, check_real, parse_dtype
from numbakern.runtime.host.dispatch import context_of
from numbakern.runtime.host.output import Output
from numbakern.runtime.host.plans import planned
from numbakern.sampling.arguments import BACKENDS, Arguments
from numbakern.sampling.inverse_cdf import GivenUniforms
from numbakern.sampling.settings import NO_TOKEN, Tokens


def _check_column(name: str, array: Buffer, count: int) -> None:
    if array.shape not in ((count,), (count, 1)):
        raise ValueError(f"{name} has shape {array.shape}; expected ({count},) or ({count}, 1)")


def _read(
    given: Arguments, name: str, uniform_sample: Array, indices: Array, dtype: Any, out: Array
) -> tuple[GivenUniforms, Tokens, Output]:
    dtype = parse_dtype("dtype", dtype, INTEGERS)
    check_ndim(name, given.values, 2)
    count = given.values.shape[0]
    if indices is not None:
        rows = given.choose_rows("sample_indices", indices, name)
        count = rows.shape[0] if rows.ndim else 1
        _check_column("sample_indices", rows, count)
    uniforms = given.small("uniform_sample", uniform_sample, FLOATS)
    _check_column("uniform_sample", uniforms, count)
    output = given.output(out, uniforms.shape, dtype)
    tokens = Tokens(output.target, nl.ABSENT, dtype == INT64, NO_TOKEN)
    return GivenUniforms(given.rows, uniforms), tokens, output


@planned
def multinomial_from_uniform(
    prob: Array,
    uniform_sample: Array,
    sample_indices: Array | None = None,
    dtype: Any = "int64",
    eps: float = 1e-6,
    *,
    out: Array | None = None,
) -> Array:
    """The first token at which the running sum of `prob`, ``(R, V)``, is at least ``u - eps``."""
    eps = check_real("eps", eps, 0, 1)
    with context_of("prob", prob) as context:
        given = Arguments(context, "prob", prob)
        uniforms, tokens, output = _read(given, "prob", uniform_sample, sample_indices, dtype, out)
        if count := output.target.size:
            BACKENDS[context].inverse_cdf(context, count, given.batch(), uniforms, eps, tokens)
        return output.deliver()


@planned
def get_sample_index(
    cumulative_prob: Array,
    uniform_sample: Array,
    sample_indices: Array | None = None,
    dtype: Any = "int64",
    *,
    out: Array | None = None,
) -> Array:
    """The first token whose entry in `cumulative_prob`, ``(R, V)``, is above u.

    Rows are searched, not scanned. Where one does not ascend, the result is a token at which it
    rises past u. NaN ends a row.
    """
    name = "cumulative_prob"
    with context_of(name, cumulative_prob) as context:
        given = Arguments(context, name, cumulative_prob)
        uniforms, tokens, output = _read(given, name, uniform_sample, sample_indices, dtype, out)
        BACKENDS[context].search(context, output.target.size, given.logits(), uniforms, tokens)
        return output.deliver()
