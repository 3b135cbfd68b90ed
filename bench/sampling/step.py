"""A server's step: penalties, log-probabilities, drafts, and many draws from one row.

Most have no peer. Each is timed in turns with a simpler call of ours, and notes its time over that.
"""

from __future__ import annotations

import functools
import statistics
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bench.harness import limit, timers
from bench.harness.case import Calls, Case, Timer, Trial, require
from bench.harness.setting import Setting
from bench.sampling import reference
from bench.sampling.rows import DISTINCT_ROWS, VOCABULARY, rows_of
from numbakern import sampling

#: What starts these cases' names, and what ends those at ten times the vocabulary and history.
PREFIX, LARGER = "step, ", ", ten times"
OVER, MEGABYTES = "time over ", "MB allocated"
_BATCHES, _DRAFTS, _DRAWS = (1, 16, 64, 512), 4, 1000
_FLAT_AND_PEAKED = "normal 1", "normal 5"
#: Calls rotate over up to 8 inputs, but over no more than this many bytes of them.
_INPUT_BYTES = 1 << 29
_FILTERS = {"top_k": 50, "top_p": 0.9}
#: Mild, since penalties in place build up from call to call.
_REPETITION = {"repetition": 1.001}
_ALL_THREE = _REPETITION | {"frequency": 0.001, "presence": 0.002}


class _Size(NamedTuple):
    setting: Setting
    kind: str
    batch: int
    scale: int

    @property
    def vocabulary(self) -> int:
        return self.scale * VOCABULARY

    @property
    def rows(self) -> np.ndarray:
        return rows_of(self.kind, self.vocabulary, "logits", np.float32)

    def inputs(self, *shape: int) -> list[Any]:
        """Logits ``(batch, *shape, V)``. The first starts with `rows`."""
        xp, count = self.setting.xp, self.batch * int(np.prod(shape))
        rows, order = xp.asarray(self.rows), xp.arange(count).reshape(self.batch, *shape)
        inputs = min(max(_INPUT_BYTES // (count * self.rows[0].nbytes), 1), 8)
        return [rows[(order + 5 * number) % DISTINCT_ROWS] for number in range(inputs)]

    def ids(self, width: int) -> np.ndarray:
        return np.random.default_rng(0).integers(self.vocabulary, size=(self.batch, width))


def _calls(size: _Size, function: Callable[..., Any], inputs: list[Any], **keywords: Any) -> Calls:
    """On a GPU they keep their results, since CuPy's pool reserves no memory for a graph."""
    kept: list[Any] = []

    def call(logits: Any, offset: int) -> Any:
        result = function(logits, **keywords, seed=1, offset=offset)
        if size.setting.is_gpu:
            kept.append(result)
        return result

    return [
        functools.partial(call, inputs[number % len(inputs)], number)
        for number in range(max(len(inputs), 2))
    ]


def _trial(calls: Calls, inputs: list[Any], check: Callable[[], bool], **others: Calls) -> Trial:
    readers = [limit.reader(logits) for logits in inputs]
    return Trial(calls, readers, lambda: require(check(), "a step gives a wrong result"), others)


def _gather_and_scatter(torch: Any, logits: Any, ids: Any, repetition: float) -> None:
    chosen = logits.gather(1, ids)
    logits.scatter_(1, ids, torch.where(chosen < 0, chosen * repetition, chosen / repetition))


def _penalize(size: _Size, width: int, amounts: dict[str, float], has_peer: bool = False) -> Trial:
    """Without amounts, the ids are those of biases."""
    setting, inputs, ids = size.setting, size.inputs(), size.ids(size.scale * width)
    biases = np.float32(ids % 7 - 3) / 1000
    on_device = setting.xp.asarray(ids)
    keywords = amounts or {"bias_ids": on_device, "bias_values": setting.xp.asarray(biases)}
    history = on_device if amounts else None
    ours = [
        functools.partial(sampling.apply_penalties, x, history, **keywords, out=x) for x in inputs
    ]

    def is_right(call: Callable[[], Any]) -> bool:
        row = setting.to_numpy(inputs[0][-1]).copy()
        call()
        expected = (
            reference.penalized(row, ids[-1], **amounts)
            if amounts
            else row + np.bincount(ids[-1], biases[-1], len(row))
        )
        return np.allclose(setting.to_numpy(inputs[0][-1]), expected, 1e-6, 1e-6)

    others, checked = {}, [ours[0]]
    if not has_peer:
        others["baseline"] = _calls(size, sampling.sample, inputs)
    elif torch := setting.torch:
        tensors = [(setting.to_torch(x), setting.to_torch(on_device)) for x in inputs]
        calls = [
            functools.partial(_gather_and_scatter, torch, *pair, **amounts) for pair in tensors
        ]
        others[f"torch {torch.__version__}"] = (
            timers.in_torch_graph(torch, calls) if setting.is_gpu else calls
        )
        checked.append(calls[0])
    return _trial(ours, inputs, lambda: all(map(is_right, checked)), **others)


def _follows(size: _Size, draw: Callable[[int], Any], chances: np.ndarray) -> bool:
    """`draw` takes an offset, and gives a token of the first row."""
    return reference.fits(np.array([int(draw(offset)) for offset in range(128)]), chances)


def _sample_with_penalties(size: _Size) -> Trial:
    xp, inputs, ids = size.setting.xp, size.inputs(), size.ids(size.scale * 2048)
    ids[0, :20] = np.argsort(-size.rows[0])[:40:2]
    mask = np.random.default_rng(1).integers(
        -(2**31), 2**31, (size.batch, size.vocabulary // 32), np.int32
    )
    amounts = {"repetition": 1.2, "frequency": 0.3, "presence": 0.4}
    keywords = {"bitmask": xp.asarray(mask), **_FILTERS}
    penalties = sampling.Penalties(xp.asarray(ids), **amounts)
    ours = _calls(size, sampling.sample, inputs, penalties=penalties, **keywords)

    def check() -> bool:
        allowed = np.unpackbits(mask[0].view(np.uint8), bitorder="little")
        row = np.where(allowed, reference.penalized(size.rows[0], ids[0], **amounts), -np.inf)
        first = {"penalties": sampling.Penalties(penalties.output_ids[:1], **amounts), **keywords}
        first["bitmask"] = keywords["bitmask"][:1]

        def draw(offset: int) -> Any:
            return sampling.sample(inputs[0][:1], **first, seed=1, offset=offset)[0]

        return bool(ours[0]()[0] == draw(0)) and _follows(
            size, draw, reference.distribution(row, False, **_FILTERS)
        )

    return _trial(ours, inputs, check, baseline=_calls(size, sampling.sample, inputs, **keywords))


def _log_probs(size: _Size, **filters: Any) -> Trial:
    inputs, row = size.inputs(), size.rows[0]
    ours = _calls(size, sampling.sample_with_log_probs, inputs, n=5, **filters)

    def check() -> bool:
        token, log_prob, rank, first, theirs = (
            size.setting.to_numpy(some)[0] for some in ours[0]()
        )
        expected, order = np.log(reference.distribution(row, False)), reference.ranking(row)
        return (
            token == int(sampling.sample(inputs[0], **filters, seed=1)[0]) == order[rank - 1]
            and np.array_equal(first, order[:5])
            and np.allclose([log_prob, *theirs], expected[[token, *first]], atol=1e-4)
        )

    return _trial(ours, inputs, check, baseline=_calls(size, sampling.sample, inputs, top_k=50))


def _verify(size: _Size, has_probs: bool, **filters: Any) -> Trial:
    """The draft is the target at a temperature of 1.2, with the same top-k."""
    inputs, top_k = size.inputs(_DRAFTS + 1), filters.get("top_k", 0)
    order = size.setting.xp.arange(size.batch * (_DRAFTS + 1)).reshape(size.batch, -1)[:, :-1]
    distinct = sampling.softmax(
        sampling.top_k_mask_logits(size.setting.xp.asarray(size.rows), top_k), 1.2
    )
    ours, drafts = [], []
    for number, logits in enumerate(inputs):
        which = (order + 5 * number) % DISTINCT_ROWS
        ids = sampling.sample(distinct, indices=which, from_probs=True, seed=number)
        drafts.append({"draft_ids": ids, "draft_probs": distinct[which] if has_probs else None})
        ours += _calls(size, sampling.verify_drafts, [logits], **drafts[-1], **filters)[:1]

    def check() -> bool:
        probs = distinct[None, :_DRAFTS]

        def draw(offset: int) -> Any:
            ids = sampling.sample(probs, from_probs=True, seed=2, offset=offset)
            draft = ids, probs if has_probs else None
            return sampling.verify_drafts(inputs[0][:1], *draft, **filters, seed=1, offset=offset)[
                0
            ][0, 0]

        tokens, accepted = map(size.setting.to_numpy, ours[0]())
        is_whole = np.array_equal((tokens >= 0).sum(1), accepted + 1)
        return is_whole and _follows(
            size, draw, reference.distribution(size.rows[0], False, **filters)
        )

    return _trial(ours, inputs, check, baseline=_calls(size, sampling.sample, inputs, **filters))


def _many_draws(size: _Size) -> Trial:
    inputs, indices = size.inputs(), size.setting.xp.zeros(_DRAWS, np.int32)
    ours = _calls(size, sampling.sample, inputs, indices=indices)

    def check() -> bool:
        return reference.fits(
            size.setting.to_numpy(ours[0]()), reference.distribution(size.rows[0], False)
        )

    return _trial(ours, inputs, check, baseline=_calls(size, sampling.sample, inputs))


class _Work(NamedTuple):
    trial: Callable[[_Size], Trial]
    #: What its time is compared with, if not a peer.
    baseline: str = ""
    kinds: tuple[str, ...] = _FLAT_AND_PEAKED
    batches: tuple[int, ...] = _BATCHES
    rows: int = 1
    grows: bool = False


def _works() -> Iterator[tuple[str, _Work]]:
    of, one_kind, tenth = functools.partial, _FLAT_AND_PEAKED[:1], VOCABULARY // 10
    for width in (16, 128, 1024, 8192):
        trial = of(_penalize, width=width, amounts=_REPETITION, has_peer=True)
        yield f"apply_penalties history={width}", _Work(trial, "", one_kind)
    for name, amounts in (("history", _ALL_THREE), ("biases", {})):
        trial = of(_penalize, width=tenth, amounts=amounts)
        yield f"apply_penalties {name}=V/10", _Work(trial, "a draw", one_kind, grows=True)
    yield (
        "sample history=2048 mask top_k=50 top_p=0.9",
        _Work(_sample_with_penalties, "no penalties", grows=True),
    )
    named = {"": {}, " top_k=50": {"top_k": 50}}
    for name, filters in named.items():
        yield (
            f"sample_with_log_probs n=5{name}",
            _Work(of(_log_probs, **filters), "sample top_k=50"),
        )
    named = {"": {}, " top_k=50 top_p=0.9": _FILTERS, " top_p=0.9": {"top_p": 0.9}}
    for has_probs in (False, True):
        for name, filters in named.items():
            work = _Work(of(_verify, has_probs=has_probs, **filters), "sample", rows=_DRAFTS + 1)
            yield f"verify_drafts n={_DRAFTS}{' draft_probs' * has_probs}{name}", work
    yield f"{_DRAWS} draws from one row", _Work(_many_draws, "one draw", batches=(1,))


def _allocated_megabytes(call: Callable[[], Any]) -> float:
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _timer(setting: Setting, work: _Work, details: dict[str, float]) -> Timer:
    time_all, ratios = setting.timer(timers.graph(16, 5)), []

    def timer(contestants: dict[str, Calls]) -> dict[str, float]:
        times = time_all(contestants)
        if work.baseline:
            ratios.append(times["ours"] / times.pop("baseline"))
            details[OVER + work.baseline] = statistics.geometric_mean(ratios)
        if work.grows and not setting.is_gpu:
            details[MEGABYTES] = _allocated_megabytes(contestants["ours"][0])
        return times

    return timer


def cases(setting: Setting) -> Iterator[Case]:
    for short_name, work in _works():
        sizes = [(batch, 1) for batch in work.batches] + [(16, 10)] * work.grows
        for batch, scale in sizes:
            name = PREFIX + short_name + LARGER * (scale > 1)
            if setting.wants(name, batch) or setting.wants("step", batch):
                # A second kind's gigabytes would be made while the first's are still held.
                kinds = work.kinds[:1] if batch * work.rows > max(_BATCHES) else work.kinds
                trials = map(work.trial, [_Size(setting, kind, batch, scale) for kind in kinds])
                nbytes, details = 4 * batch * work.rows * scale * VOCABULARY, {}
                timer = _timer(setting, work, details)
                yield Case("sampling", name, batch, nbytes, timer, trials, details=details)
