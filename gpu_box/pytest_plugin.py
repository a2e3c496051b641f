"""Lets a file of tests go on where an earlier command ran out of time, and reports its counts as the part's result."""

import os
from pathlib import Path
from typing import Any

import pytest

from gpu_box.schedule import FINDING, PART_FOLDER


def _passed_file() -> Path:
    return Path(os.environ[PART_FOLDER], "passed.txt")


def _passed_tests() -> list[str]:
    return _passed_file().read_text().splitlines() if _passed_file().exists() else []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--small", action="store_true", help="run only the first test")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("small"):
        del items[1:]
    passed = _passed_tests()
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" and report.passed:
        with _passed_file().open("a") as file:
            print(report.nodeid, file=file)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and _passed_tests():
        session.exitstatus = pytest.ExitCode.OK
    is_skipped_whole = session.exitstatus == pytest.ExitCode.OK and not _passed_tests()
    if is_skipped_whole:  # as when torch cannot use the card, which must not look like a pass
        session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED


def pytest_terminal_summary(terminalreporter: Any) -> None:
    failed, errors, skipped = (len(terminalreporter.stats.get(kind, [])) for kind in ("failed", "error", "skipped"))
    terminalreporter.write_line(f"{FINDING}{len(_passed_tests())} passed, {failed + errors} failed, {skipped} skipped")
