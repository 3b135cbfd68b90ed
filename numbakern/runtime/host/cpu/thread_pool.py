"""The compiled code that runs CPU launches, and the worker threads that help it.

The caller *owns* the pool for one launch, and takes tasks from the same counter as the workers. It
waits only for tasks that have begun, never for a thread, so a worker that the system does not
schedule costs nothing. OpenMP's barrier waits for every thread, which takes milliseconds on busy
cores; its threads also do not survive a fork, and its settings are shared with torch.

Workers are threads of the operating system that never run Python. Thread n wakes threads 2n + 1 and
2n + 2, and the caller is thread 0.
"""

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i64

#: Words in the pool's state. Those that different threads write have their own cache lines.
_LINE = 16
IS_OWNED, STARTED, MOST_THREADS, WORKER_FUNCTION = range(4)
UNCLAIMED, _DONE = _LINE, 2 * _LINE
_LAUNCH, _TASKS, _THREADS, _FLOAT_MODES = range(3 * _LINE, 3 * _LINE + 4)
#: Words in a thread's state, which follows the pool's.
_POOL, _NUMBER, _IS_ASLEEP, _SEMAPHORE = range(4)
#: Words in a launch's header. With an `_ITEM_COUNT`, the time is for each item.
_LENGTH, _ENTRY, _LAUNCH_TASKS, _NANOSECONDS, _ITEM_COUNT, _KERNEL = range(6)
#: Less work than this does not repay another thread.
NANOSECONDS_PER_THREAD = 3000
#: An idle worker spins, and then offers its core for about a millisecond, before it sleeps.
_SPINS, _YIELDS = 64, 2000

_new_lock = nl.c_function("PyThread_allocate_lock", 0)
_acquire = nl.c_function("PyThread_acquire_lock", 2)
_release = nl.c_function("PyThread_release_lock", 1)
_start_thread = nl.c_function("PyThread_start_new_thread", 2)
_take_gil, _drop_gil = nl.c_function("PyGILState_Ensure", 0), nl.c_function("PyGILState_Release", 1)
_get_float_modes, _set_float_modes = nl.c_function("fegetenv", 1), nl.c_function("fesetenv", 1)


def state_words(threads: int) -> int:
    return (4 + threads) * _LINE


@nl.device_function
def _thread_state(pool: Pointer[i64], number: i64) -> Pointer[i64]:
    return pool + (4 + number) * _LINE


@nl.device_function
def _start_workers(pool: Pointer[i64], threads: i64) -> None:
    """If the system refuses a thread, launches make do with fewer."""
    gil = _take_gil()
    while pool[STARTED] + 1 < threads:
        pool[STARTED] += 1
        own = _thread_state(pool, pool[STARTED])
        own[_POOL], own[_NUMBER], own[_IS_ASLEEP] = nl.address_of(pool), pool[STARTED], 0
        own[_SEMAPHORE] = _new_lock()
        if own[_SEMAPHORE]:
            _acquire(own[_SEMAPHORE], 1)
            _start_thread(pool[WORKER_FUNCTION], nl.address_of(own))
    _drop_gil(gil)


@nl.device_function
def _run_task(launch: Pointer[i64], task: i64) -> None:
    nl.call_c(launch[_ENTRY], (task, nl.address_of(launch + _KERNEL)))


@nl.device_function
def _take_tasks(pool: Pointer[i64], number: i64) -> None:
    """A launch cannot end while a claimed task is uncounted, so only then is it safe to read."""
    for child in range(2 * number + 1, min(2 * number + 3, pool[_THREADS])):
        other = _thread_state(pool, child)
        if nl.ordered_load(other + _IS_ASLEEP) and nl.ordered_exchange(other + _IS_ASLEEP, 0):
            _release(other[_SEMAPHORE])
    done, left = 0, nl.ordered_add(pool + UNCLAIMED, -1)
    if left > 0 and number:  # so that flush-to-zero, say, does not depend on who takes a task
        _set_float_modes(nl.address_of(pool + _FLOAT_MODES))
    while left > 0:
        _run_task(nl.cast(pool[_LAUNCH], i64), pool[_TASKS] - left)
        done, left = done + 1, nl.ordered_add(pool + UNCLAIMED, -1)
    if done:
        nl.ordered_add(pool + _DONE, done)


@nl.device_function
def _has_work(pool: Pointer[i64], number: i64) -> bool:
    return nl.ordered_load(pool + UNCLAIMED) > 0 and number < pool[_THREADS]


def _work(state: i64) -> None:
    own, idle = nl.cast(state, i64), 0
    pool, number = nl.cast(own[_POOL], i64), own[_NUMBER]
    while True:
        idle += 1
        if _has_work(pool, number):
            _take_tasks(pool, number)
            idle = 0
        elif idle < _SPINS:
            nl.pause()
        elif idle < _SPINS + _YIELDS:
            nl.yield_core()
        else:
            nl.ordered_exchange(own + _IS_ASLEEP, 1)
            # Whoever clears the flag first decides whether the semaphore is released.
            if not (_has_work(pool, number) and nl.ordered_exchange(own + _IS_ASLEEP, 0)):
                _acquire(own[_SEMAPHORE], 1)
            idle = 0


work = jit.HostFunction(_work, from_c=True)


@nl.device_function
def _share(pool: Pointer[i64], launch: Pointer[i64], tasks: i64, left: i64, threads: i64) -> None:
    if pool[STARTED] + 1 < threads:
        _start_workers(pool, threads)
    pool[_LAUNCH], pool[_TASKS], pool[_THREADS] = nl.address_of(launch), tasks, threads
    pool[_DONE] = 0
    _get_float_modes(nl.address_of(pool + _FLOAT_MODES))
    nl.ordered_exchange(pool + UNCLAIMED, left)
    _take_tasks(pool, 0)
    nl.wait_until(pool + _DONE, left)
    nl.ordered_exchange(pool + IS_OWNED, 0)


@jit.HostFunction
def run(state: i64, launch: Pointer[i64]) -> None:
    """Run a `LaunchList`. While another caller owns the pool, this one works alone."""
    pool = nl.cast(state, i64)
    while launch[_LENGTH]:
        tasks, nanoseconds = launch[_LAUNCH_TASKS], launch[_NANOSECONDS]
        if launch[_ITEM_COUNT]:
            items = nl.cast(launch[_ITEM_COUNT], nl.i32)[0]
            tasks, nanoseconds = (items + nl.TASK_ITEMS - 1) // nl.TASK_ITEMS, items * nanoseconds
        threads = min(pool[MOST_THREADS], tasks, nanoseconds // NANOSECONDS_PER_THREAD)
        for task in range(tasks):
            if threads > 1 and not nl.ordered_exchange(pool + IS_OWNED, 1):
                _share(pool, launch, tasks, tasks - task, threads)
                break
            _run_task(launch, task)
        launch = launch + launch[_LENGTH]
