"""The compiled code that calls the CUDA driver. It needs no GPU to compile.

`driver` is the address of a GPU's table of words: its primary context, and then `FUNCTIONS`.
"""

from numbakern.runtime import jit
from numbakern.runtime import lang as nl
from numbakern.runtime.lang import Pointer, i32, i64

FUNCTIONS = (
    "cuCtxGetCurrent",
    "cuCtxPushCurrent",
    "cuCtxPopCurrent",
    "cuThreadExchangeStreamCaptureMode",
    "cuStreamIsCapturing",
    "cuStreamGetId",
    "cuLaunchKernelEx",
)
_CONTEXT, _GET_CONTEXT, _PUSH, _POP, _EXCHANGE_MODE, _IS_CAPTURING, _GET_ID, _LAUNCH = range(8)
#: Words in a launch's header.
_LENGTH, _FUNCTION, _BLOCKS, _THREADS, _SHARED, _CLUSTER, _OVERLAPS, _FIELDS = range(8)
_MOST_FIELDS = 512
#: Values and sizes from cuda.h.
_RELAXED, _CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 2, 4, 6
_CONFIG_WORDS, _ATTRIBUTE_WORDS = 7, 9

_one_word, _pointers = nl.local_array(i64, 1), nl.local_array(i64, _MOST_FIELDS)
_config, _attributes = nl.local_array(i64, _CONFIG_WORDS), nl.local_array(i64, 2 * _ATTRIBUTE_WORDS)


@nl.device_function
def _push_context(table: Pointer[i64]) -> bool:
    """Unless it is current already."""
    current = _one_word()
    current[0] = 0
    nl.call_c(table[_GET_CONTEXT], (nl.address_of(current),))
    return current[0] != table[_CONTEXT] and nl.call_c(table[_PUSH], (table[_CONTEXT],)) == 0


@nl.device_function
def _pop_context(table: Pointer[i64]) -> None:
    nl.call_c(table[_POP], (nl.address_of(_one_word()),))


@nl.device_function
def _exchange_mode(table: Pointer[i64], mode: i64) -> i64:
    exchanged = _one_word()
    exchanged[0] = mode
    nl.call_c(table[_EXCHANGE_MODE], (nl.address_of(exchanged),))
    return exchanged[0]


@jit.HostFunction
def enter(driver: i64) -> i64:
    """Make the GPU current, and let this thread allocate and wait while any thread is capturing a
    graph, which by default would end that capture. Gives what `leave` takes.
    """
    table = nl.cast(driver, i64)
    return i64(_push_context(table)) | _exchange_mode(table, _RELAXED) << 1


@jit.HostFunction
def leave(driver: i64, entered: i64) -> None:
    table = nl.cast(driver, i64)
    _exchange_mode(table, entered >> 1)
    if entered & 1:
        _pop_context(table)


@jit.HostFunction
def identify(driver: i64, stream: i64) -> i64:
    """A positive number that no other stream ever has, or 0 during capture, or minus an error."""
    table, answer = nl.cast(driver, i64), _one_word()
    pushed, answer[0] = _push_context(table), 0
    status = nl.call_c(table[_IS_CAPTURING], (stream, nl.address_of(answer)))
    is_capturing = answer[0] != 0
    if not (status or is_capturing):
        status = nl.call_c(table[_GET_ID], (stream, nl.address_of(answer)))
    if pushed:
        _pop_context(table)
    return -i64(status) if status else 0 if is_capturing else answer[0] + 1


@jit.HostFunction
def run(driver: i64, stream: i64, launch: Pointer[i64]) -> i32:
    """Queue a `LaunchList`, and give the driver's status."""
    table, config, attributes, pointers = (
        nl.cast(driver, i64),
        _config(),
        _attributes(),
        _pointers(),
    )
    status = i32(0)
    while launch[_LENGTH] and not status:
        for word in range(2 * _ATTRIBUTE_WORDS):
            attributes[word] = 0
        attributes[0], attributes[1] = _PROGRAMMATIC_SERIALIZATION, 1
        cluster = attributes + _ATTRIBUTE_WORDS * launch[_OVERLAPS]
        cluster[0], cluster[1], cluster[2] = _CLUSTER_DIMENSION, launch[_CLUSTER] | 1 << 32, 1
        # Three 32-bit sizes of the grid, three of a block, and the bytes of dynamic shared memory.
        config[0], config[1] = launch[_BLOCKS] | 1 << 32, 1 | launch[_THREADS] << 32
        config[2], config[3], config[4] = 1 | 1 << 32, launch[_SHARED], stream
        config[5], config[6] = nl.address_of(attributes), launch[_OVERLAPS] + (launch[_CLUSTER] > 1)
        for field in range(launch[_LENGTH] - _FIELDS):
            pointers[field] = nl.address_of(launch + (_FIELDS + field))
        if launch[_BLOCKS]:
            call = nl.address_of(config), launch[_FUNCTION], nl.address_of(pointers), i64(0)
            status = nl.call_c(table[_LAUNCH], call)
        launch = launch + launch[_LENGTH]
    return status
