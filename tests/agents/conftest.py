import sys

import pytest

from megaflow.agents.verl.loops import REGISTERED
from tests.agents.support import Player


@pytest.fixture(autouse=True)
def _without_players_or_verls_modules_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    of_wider_fixtures = len(Player.open)
    yield
    while len(Player.open) > of_wider_fixtures:
        Player.open.pop().close()
    REGISTERED.clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]
