"""The pytest plugin of `run.py`'s workers, which share out the cases through a folder.

A worker takes case N by creating `N.taken` there, and leaves its outcome in `N.done`.
"""

import json
import os
import re
import sys
from collections import Counter
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--shared-folder", type=Path)
    parser.addoption("--cases-on", help="the device")
    parser.addoption("--first-cases", type=int, help="how many of each test")


def _publish(path, value):
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(value))
    draft.replace(path)


def _device_of(item):
    values = item.callspec.params if hasattr(item, "callspec") else {}
    return values.get("device", values.get("triton_device"))


def _in_turns(items, config):
    """Each test's first case, then each one's second, and so on."""
    seen, turns = Counter(), {}
    for item in items:
        if _device_of(item) == config.option.cases_on:
            turns[item] = seen[item.function]
            seen[item.function] += 1
    most = config.option.first_cases or len(items)
    return sorted((item for item in turns if turns[item] < most), key=turns.get)


def _spoils_the_process(failure):
    """After a bad access or a broken capture, its later cases would fail too."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return False
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return bool(re.search("captur(e|ing)", failure))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    item.reports.append(report)
    return report


def _outcome(reports):
    odd = [x for x in reports if x.failed] or [x for x in reports if x.skipped]
    last = (odd or reports)[0]
    return {
        "outcome": last.outcome,
        "seconds": sum(report.duration for report in reports),
        "text": last.longrepr[2] if last.skipped else last.longreprtext,
    }


def pytest_runtestloop(session):
    if session.testsfailed:
        raise session.Interrupted("the cases could not be collected")
    folder = session.config.option.shared_folder
    items = _in_turns(session.items, session.config)
    _publish(folder / "cases.json", [item.nodeid for item in items])
    for number, item in enumerate(items):
        try:
            with open(folder / f"{number}.taken", "x") as claim:
                claim.write(str(os.getpid()))
        except FileExistsError:
            continue
        item.reports = []
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        _publish(folder / f"{number}.done", result := _outcome(item.reports))
        if result["outcome"] == "failed" and _spoils_the_process(result["text"]):
            break
    return True
