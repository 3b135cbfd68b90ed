"""The ways of timing. Each GPU method is the one by which the peers' times were recorded."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

from bench.harness.case import Calls, Timer

#: Long enough for another library's idle threads to stop spinning.
_SETTLE_SECONDS = 0.03


def interleaved(seconds: float) -> Timer:
    """On the CPU, contestants take turns, so that a noisy machine slows them all alike."""

    def timer(contestants: dict[str, Calls]) -> dict[str, float]:
        samples: dict[str, list[float]] = {name: [] for name in contestants}
        deadline, rounds = time.perf_counter() + seconds, 0
        while rounds < 3 or time.perf_counter() < deadline:
            rounds += 1
            for name, calls in contestants.items():
                time.sleep(_SETTLE_SECONDS)
                calls[-1]()  # wakes the threads, and leaves the first input out of the caches
                samples[name] += [_wall_us(call) for call in calls]
        return {name: statistics.median(times) for name, times in samples.items()}

    return timer


def _wall_us(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def _event_us(call: Callable[[], Any]) -> float:
    import cupy

    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record()
    call()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) * 1e3


def _each(time_calls: Callable[[Calls], float]) -> Timer:
    return lambda contestants: {name: time_calls(calls) for name, calls in contestants.items()}


class OwnGraph(list[Callable[[], Any]]):
    """A peer's calls, which its own library must put in a graph."""

    def __init__(self, calls: Calls, capture: Callable[[int], Callable[[], Any]]) -> None:
        super().__init__(calls)
        #: Takes the graph's length, and gives what replays it.
        self.capture = capture


def in_torch_graph(torch: Any, calls: Calls) -> OwnGraph:
    """For calls that allocate tensors, which only torch's own capture keeps for the graph."""

    def capture(length: int) -> Callable[[], Any]:
        calls[0]()
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            for number in range(length):
                calls[number % len(calls)]()
        return captured.replay

    return OwnGraph(calls, capture)


def graph(length: int, replays: int, by_wall_clock: bool = False) -> Timer:
    """The median replay of a CUDA graph of `length` calls, per call."""

    def time_replays(launch: Callable[[], Any], stream: Any) -> float:
        def replay_and_wait() -> None:
            launch()
            stream.synchronize()

        replay_and_wait()
        times = [
            _wall_us(replay_and_wait) if by_wall_clock else _event_us(launch)
            for _ in range(replays)
        ]
        return statistics.median(times) / length

    def time_calls(calls: Calls) -> float:
        import cupy

        if isinstance(calls, OwnGraph):
            return time_replays(calls.capture(length), cupy.cuda.get_current_stream())
        calls[0]()
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for number in range(length):
                calls[number % len(calls)]()
            return time_replays(stream.end_capture().launch, stream)

    return _each(time_calls)


def events(warm_up: int) -> Timer:
    """The median of CUDA events around each ordinary call, after the first `warm_up`."""
    return _each(lambda calls: statistics.median([_event_us(call) for call in calls][warm_up:]))


def once_each(warm_up: int) -> Timer:
    """`events` for the CPU, where calls that change what they work on cannot take turns."""
    return _each(lambda calls: statistics.median([_wall_us(call) for call in calls][warm_up:]))


def latencies(warm_up: int, wait: Callable[[], None], details: dict[str, float]) -> Timer:
    """The median wall time of a call and a `wait`. Our 99th percentile goes into `details`."""

    def timer(contestants: dict[str, Calls]) -> dict[str, float]:
        times = {
            name: [_wall_us(lambda call=call: (call(), wait())) for call in calls][warm_up:]
            for name, calls in contestants.items()
        }
        details["99th percentile"] = statistics.quantiles(times["ours"], n=100)[-1]
        return {name: statistics.median(some) for name, some in times.items()}

    return timer
