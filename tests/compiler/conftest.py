import itertools
import sys

import pytest

_packages = itertools.count()


@pytest.fixture
def out(tmp_path, monkeypatch):
    """A folder to generate into, which can be imported under a name of its own."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return tmp_path / f"generated_{next(_packages)}"
