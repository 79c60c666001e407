"""Lets scripts/test-gpu report each failure as it comes, and go on after one that breaks CUDA."""

import os
import sys

import pytest

_reporters = []


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        _reporters.append(session.config.pluginmanager.get_plugin("terminalreporter"))


def pytest_collection_modifyitems(items):
    """These take the longest, and only a GPU can run them."""
    items.sort(key=lambda item: "same_answer" not in item.name)


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """The run may be cut off before its summary."""
    for reporter in _reporters if report.failed else ():
        reporter.write_line(f"\n{report.longreprtext}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """After a bad memory access every CUDA call of the process fails. xdist replaces a worker that exits."""
    try:
        return (yield)
    finally:
        torch = sys.modules.get("torch")
        if hasattr(item.config, "workerinput") and torch and torch.cuda.is_initialized():
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                os._exit(1)
