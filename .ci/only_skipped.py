"""A pytest plugin that runs only what a JUnit report skipped, now that the packages are there."""

from __future__ import annotations

from xml.etree import ElementTree

import pytest

_lacking_a_package: set[str] = set()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--skipped-in", metavar="REPORT", required=True)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    passed = {
        f"{case.get('classname')}.{case.get('name')}"
        for case in ElementTree.parse(config.getoption("--skipped-in")).iter("testcase")
        if not any(child.tag in ("skipped", "failure", "error") for child in case)
    }
    items[:] = [item for item in items if _junit_name(item) not in passed]


def _junit_name(item: pytest.Item) -> str:
    path, bracket, parameters = item.nodeid.partition("[")
    return path.replace(".py::", ".").replace("::", ".").replace("/", ".") + bracket + parameters


def pytest_runtest_logreport(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.skipped and "could not import" in str(report.longrepr):
        _lacking_a_package.add(report.nodeid)


pytest_collectreport = pytest_runtest_logreport


def pytest_sessionfinish(session: pytest.Session) -> None:
    if _lacking_a_package:
        print(f"\nStill skipped for want of a package: {', '.join(sorted(_lacking_a_package))}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
