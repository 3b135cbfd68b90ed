import tracemalloc


def usual_peak(call):
    """The host memory that a repeated call takes. The first compiles, and any may make a plan."""
    call()
    peaks = []
    for _ in range(3):
        tracemalloc.start()
        call()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return min(peaks)
