"""Run the tests that did not pass in a JUnit report, now that the packages they need are there."""

from __future__ import annotations

import sys
from xml.etree import ElementTree

import pytest


class OnlySkipped:
    def __init__(self, report: str) -> None:
        self.passed = {
            f"{case.get('classname')}.{case.get('name')}"
            for case in ElementTree.parse(report).iter("testcase")
            if not any(child.tag in ("skipped", "failure", "error") for child in case)
        }
        self.lacking_a_package: list[str] = []

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if _junit_name(item) not in self.passed]

    def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        if report.skipped and "could not import" in str(report.longrepr):
            self.lacking_a_package.append(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport


def _junit_name(item: pytest.Item) -> str:
    path, bracket, parameters = item.nodeid.partition("[")
    return path.replace(".py::", ".").replace("::", ".").replace("/", ".") + bracket + parameters


def main(report: str, *pytest_arguments: str) -> int | str:
    plugin = OnlySkipped(report)
    status = pytest.main(["-m", "not gpu", *pytest_arguments], plugins=[plugin])
    if plugin.lacking_a_package:
        return f"Still skipped for want of a package: {', '.join(plugin.lacking_a_package)}"
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
