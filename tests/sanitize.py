"""Run the GPU tests under compute-sanitizer. Other arguments go to pytest.

Each job is a pytest process under its own sanitizer, and takes the next test that no job has
claimed. pytest-xdist cannot do this: a sanitizer that follows its workers can hang.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.sanitized import TOOL

#: The sanitizer listens on the first free port from its own, and jobs would race for one.
FIRST_PORT, PORTS_PER_JOB = 49152, 100
#: Parts of the names of our kernels. Without this filter, racecheck reports races in cuDNN.
OUR_KERNELS = ("numbakern", "reverse_and_count")
OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


def pytest_addoption(parser):
    parser.addoption("--claims", type=Path, help="a folder that the jobs share")


def allocate_without_a_pool(size):
    import cupy

    try:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == OUT_OF_MEMORY:  # the pool raises a MemoryError, and tests expect one
            raise MemoryError(f"the GPU has no room for {size} bytes") from error
        raise


def pytest_configure():
    if TOOL == "memcheck":  # an overrun inside CuPy's pool would go unreported
        import cupy

        from numbakern.runtime.host.cuda import scratch

        cupy.cuda.set_allocator(allocate_without_a_pool)
        scratch.STREAM_BYTES = -1  # and so would one inside a stream's scratch memory


def pytest_runtestloop(session):
    if session.testsfailed:
        raise session.Interrupted("errors during collection")
    for number, item in enumerate(session.items):
        try:
            (session.config.option.claims / str(number)).mkdir()
        except FileExistsError:
            continue
        # The next test is not known yet, so only the session's fixtures are kept.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=session)
        if session.shouldfail:
            break
    return True


def command(tool, job, claims):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    sanitizer += ["--target-processes", "application-only", "--report-api-errors", "no"]
    # A backtrace has the tool walk Python's frames. A report follows its test's name in the log.
    sanitizer += ["--show-backtrace", "no", "--port", str(FIRST_PORT + PORTS_PER_JOB * job)]
    sanitizer += ["--launch-timeout", "600"]  # imports can outlast the default of 10 s
    for name in OUR_KERNELS:
        sanitizer += ["--kernel-name", f"kns={name}"]
    pytest = [sys.executable, "-u", "-m", "pytest", "-p", "tests.sanitize", f"--claims={claims}"]
    # After a fault on the GPU, a job would go on to claim and fail every test that is left.
    pytest += ["--maxfail=5", "-v", "-m", "gpu", "--hypothesis-profile=brief"]
    return sanitizer + pytest


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.sanitize", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("tool", choices=("memcheck", "racecheck"))
    parser.add_argument("--jobs", type=int, default=4, help="(default: 4)")
    parser.add_argument("--logs", type=Path, default="build/sanitize", help="(%(default)s)")
    options, for_pytest = parser.parse_known_args()
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; expected at least 1")
    if not shutil.which("compute-sanitizer"):
        sys.exit("error: compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    environment = {"BAD_INPUT_EXAMPLES": "20", **os.environ}
    environment |= {"NUMBAKERN_REQUIRE_GPU": "1", "NUMBAKERN_SANITIZER": options.tool}
    options.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as claims:
        running = {}
        for job in range(options.jobs):
            log = options.logs / f"{options.tool}-{job}.log"
            with log.open("w") as output:
                running[log] = subprocess.Popen(
                    command(options.tool, job, claims) + for_pytest,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
        failed = [str(log) for log, process in running.items() if process.wait()]
        count = len(os.listdir(claims))
    if failed:
        sys.exit(f"error: a test failed or {options.tool} found a fault; see {', '.join(failed)}")
    print(f"{options.tool} found no fault; {count} tests passed or were skipped")


if __name__ == "__main__":
    main()
