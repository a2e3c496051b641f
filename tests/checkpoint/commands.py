"""`megaflow train` and `megaflow plan` on a tiny model, in this process."""

import json
from typing import NamedTuple

import pytest

from megaflow.cli import main
from megaflow.cluster.pools import Pools


class Result(NamedTuple):
    status: int
    text: str


@pytest.fixture
def command(shells, monkeypatch, capsys):
    close = Pools.close

    def stop_workers_first(pools):
        shells.take_back()
        close(pools)

    monkeypatch.setattr(Pools, "close", stop_workers_first)

    def run(*words):
        capsys.readouterr()
        status = main(list(map(str, words)))
        return Result(status, "".join(capsys.readouterr()))

    return run


def write_examples(path, count=8):
    path.write_text("".join(json.dumps({"prompt": f"{n}+{n}=", "completion": f"{2 * n}"}) + "\n" for n in range(count)))
    return path


def sft_keys(model, folder):
    """Three steps that start no sampler."""
    if not (folder / "train.jsonl").exists():
        write_examples(folder / "train.jsonl")
    return [
        "flow=sft",
        f"model.path={model}",
        f"data.train_files={folder / 'train.jsonl'}",
        "data.train_batch_size=2",
        "actor.optim.lr=1e-3",
        "trainer.total_training_steps=3",
        f"trainer.default_local_dir={folder / 'run'}",
    ]


def saved_steps(run):
    return sorted(int(path.parent.name.rpartition("_")[2]) for path in run.glob("global_step_*/megaflow.json"))
