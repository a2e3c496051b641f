"""Damaged checkpoints, changed data and a full disk never pass in silence."""

import hashlib
import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
import torch

from megaflow.batch import Batch
from megaflow.checkpoint.carried import save_carried
from megaflow.cli import main
from megaflow.errors import RunError, UserError
from megaflow.run import launch
from tests.convert.files import assert_same_bits, tensors_in
from tests.support.runs import megatron, opened, tiny_setup, train

SFT = ["flow=sft", "data={text_as_chat:false,response_key:data_source}", "trainer.total_training_steps=4"]


@pytest.fixture
def stopped(shells, tiny, tmp_path, tmp_path_factory, cache=[]):  # noqa: B006
    """A copy of a run on two ranks that saved steps 1 and 2, and stopped."""
    if not cache:
        cache.append(tmp_path_factory.mktemp("stopped"))
        train(shells, tiny(), cache[0], *SFT, "trainer={save_freq:1,stop_after_step:2}", megatron("actor", tp=2))
    return shutil.copytree(cache[0] / "run", tmp_path / "run")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)


def test_the_manifest_has_the_sha256_of_every_ranks_file(stopped):
    step = stopped / "global_step_2"
    manifest = json.loads((step / "megaflow.json").read_text())
    assert "actor/dist_ckpt/__1_0.distcp" in manifest["files"]
    assert manifest["sha256"] == {n: hashlib.sha256((step / n).read_bytes()).hexdigest() for n in manifest["files"]}


def test_a_flipped_bit_sends_a_resume_to_the_checkpoint_before(shells, tiny, tmp_path, stopped, capsys):
    flip_a_bit(stopped / "global_step_2/actor/dist_ckpt/__1_0.distcp")
    train(shells, tiny(), tmp_path, *SFT)
    printed = capsys.readouterr()
    assert "resuming after step 1" in printed.out and "__1_0.distcp is damaged" in printed.err
    assert (stopped / "replaced_1/global_step_2").is_dir()


@pytest.mark.parametrize("part", ["", "/actor", "/actor/dist_ckpt"])
def test_a_flipped_bit_is_not_converted(stopped, tmp_path, capsys, part):
    flip_a_bit(stopped / "global_step_2/actor/dist_ckpt/__0_0.distcp")
    assert main(["convert", f"{stopped}/global_step_2{part}", str(tmp_path / "out")]) == 2
    assert "__0_0.distcp is damaged" in capsys.readouterr().err


def test_a_flipped_bit_is_not_taken_as_a_starting_model(stopped, tmp_path):
    flip_a_bit(stopped / "global_step_2/actor/dist_ckpt/__0_0.distcp")
    with pytest.raises(UserError, match=r"__0_0\.distcp is damaged"):
        tiny_setup(stopped / "global_step_2", tmp_path / "new", *SFT)


def test_a_changed_digit_in_the_manifest_is_found(shells, tiny, tmp_path, stopped):
    manifest = stopped / "global_step_1/megaflow.json"
    manifest.write_text(manifest.read_text().replace('"rows_used": 4', '"rows_used": 0'))
    resuming = f"trainer={{resume_mode:resume_path,resume_from_path:'{manifest.parent}'}}"
    with pytest.raises(UserError, match=r"megaflow\.json is damaged"):
        train(shells, tiny(), tmp_path, *SFT, resuming)


def test_converting_a_run_gives_its_newest_weights(shells, tiny, tmp_path, stopped, capsys):
    train(shells, tiny(), tmp_path, *SFT)
    assert "training files" not in capsys.readouterr().err, "the same data in another folder is no change"
    assert not (stopped / "global_step_4").exists()
    assert main(["convert", str(stopped), str(tmp_path / "out")]) == 0
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(stopped / "final"))


def test_other_data_with_as_many_rows_gets_a_notice(shells, tiny, tmp_path, stopped, capsys):
    tiny_setup(tiny(), tmp_path, *SFT)
    (other := tmp_path / "other.jsonl").write_text((tmp_path / "train.jsonl").read_text().replace("toy", "yot"))
    train(shells, tiny(), tmp_path, *SFT, f"data.train_files={other}")
    assert "the training files have changed since the checkpoint" in capsys.readouterr().err


@contextmanager
def small_disk(folder, kilobytes):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={kilobytes}k", "tmpfs", folder]).returncode:
        pytest.skip("only root can mount a small disk")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(
    ("save_freq", "kilobytes", "kept"),
    [(1, 2500, r"The last complete checkpoint is .*global_step_\d"), (-1, 100, "There is no checkpoint yet")],
    ids=["in a save", "in the export"],
)
def test_a_full_disk_is_named(shells, tiny, tmp_path, monkeypatch, save_freq, kilobytes, kept):
    monkeypatch.setattr(launch, "open_run", lambda setup, *_: opened(shells, setup))
    with small_disk(tmp_path / "disk", kilobytes) as disk:
        keys = f"trainer={{default_local_dir:'{disk}/run',save_freq:{save_freq},total_training_steps:9}}"
        with pytest.raises(RunError, match=rf"^the disk at {disk}, .* is full \(No space left.*\n{kept}$"):
            launch.train(tiny_setup(tiny(), tmp_path, *SFT, keys))


def test_responses_sampled_ahead_meet_a_full_disk_with_the_error_that_a_run_reports(tmp_path):
    with small_disk(tmp_path / "disk", 100) as disk, pytest.raises(OSError, match="No space left"):
        save_carried(disk, Batch(seed=torch.arange(100_000)))
