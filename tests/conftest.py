import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Tiny models gain nothing from threads that spin between operations, and other ranks lose their cores to them.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    if not asks_for_gpu(config.getoption("markexpr")):  # the exact comparisons are for fp32 on a CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # A loop on the null GPU takes over 10 GB, so those go before the warm workers of other tests fill the memory.
    emulated = Path(__file__).parent / "emulated"
    items.sort(key=lambda item: not item.path.is_relative_to(emulated) or "ray_cluster" in item.fixturenames)


def asks_for_gpu(markers):
    return re.search(r"(?<!not )\bgpu\b", " ".join(markers.split())) is not None


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config changes)` is the folder of such a model."""
    from tests.support.models import save_tiny_model

    folders = {}

    def folder(family="llama", **changes):
        key = json.dumps([family, changes], sort_keys=True)
        if key not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(family), family, **changes)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def ray_cluster():
    from megaflow.cluster.session import ray_session

    os.environ.pop("RAY_ADDRESS", None)
    with ray_session():
        yield


@pytest.fixture(scope="session")
def _warm_shells(ray_cluster):
    from tests.support.runs import WarmShells

    return WarmShells()


@pytest.fixture
def shells(_warm_shells, monkeypatch):
    monkeypatch.setattr("megaflow.cluster.group.spawn", _warm_shells.spawn)
    yield _warm_shells
    _warm_shells.take_back()


@pytest.fixture
def plan(capsys, monkeypatch):
    """The exit status, and the facts or the text."""

    from megaflow.cli import main

    def run(*words, as_json=True):
        with monkeypatch.context() as patch:
            patch.setattr("ray.init", lambda *args, **options: pytest.fail("Ray was started"))
            capsys.readouterr()
            status = main(["plan", *map(str, words), *["--json"] * as_json])
        out, err = capsys.readouterr()
        return status, json.loads(out) if as_json else out + err

    return run
