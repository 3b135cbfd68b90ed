"""The benchmark of a server's step checks its results, and its tables give the right ratios."""

from argparse import Namespace

from bench.harness.setting import Setting
from bench.sampling import step, tables


def test_every_case_passes_its_check(device):
    options = Namespace(cases=["step"], batches=[1], seconds=0)
    cases = list(step.cases(Setting(device.name, options)))
    assert len({case.name for case in cases}) == 16
    for case in cases:
        next(iter(case.trials)).check()


def test_the_tables_set_each_case_against_its_own_baseline():
    def result(us, peer_us=None, **details):
        return {"us": us, "peer_us": peer_us, "details": details}

    results = {
        ("step, a", 1): result(2, 6),
        ("step, b", 16): result(4, **{"time over a draw": 1.5, "MB allocated": 1}),
        ("step, b, ten times", 16): result(36, **{"MB allocated": 8}),
    }
    assert tables.step_table(results).splitlines()[2:] == [
        "| a | Speed-up over torch | 2.0 (3.00) |  |",
        "| b | Time over a draw |  | 4.0 (1.50) |",
    ]
    assert tables.growth_table(results).splitlines()[2:] == ["| b | 9.0 | 1.0 | 8.0 |"]
