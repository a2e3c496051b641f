import sys

import pytest


@pytest.fixture(autouse=True)
def _without_verls_modules_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]
