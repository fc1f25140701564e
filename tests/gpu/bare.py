"""A pytest plugin for machines with few packages: what lacks one is skipped, by name."""

import importlib.util
import re

import pytest

REQUIRED = ("optgen", "tests", "torch", "triton", "sympy", "jinja2")


def _skip_if_a_package_is_missing(report):
    found = report.failed and re.search(r"No module named '(\w+)'", report.longreprtext)
    if found and found[1] not in REQUIRED and not importlib.util.find_spec(found[1]):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"{found[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_a_package_is_missing((yield))
