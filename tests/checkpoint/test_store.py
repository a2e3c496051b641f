"""Publishing and pruning, with a kill or a write error at every single step of them."""

import errno
import itertools
import json
import os
import signal
import sys

import pytest

from megaflow.checkpoint.manifest import MANIFEST, publish
from megaflow.checkpoint.store import BEST, LATEST, Retention, Store
from megaflow.errors import UserError


def save(root, step, retention=Retention(), score=None):  # noqa: B008
    store = Store(root)
    roles = ["actor", "critic"]
    folder = store.begin(step, roles)
    for role in roles:
        (folder / role).mkdir()
        (folder / role / "weights").write_text(f"{role} at {step}")
        publish(folder / role, {})
    store.publish(step, {"roles": roles, "metrics": {"score": score}})
    store.tidy(retention)


def steps(root):
    return list(Store(root).folders())


def interrupted_save(root, at, how):
    """In a child, which is killed or sees a full disk at its `at`-th operation on files. True if it got through."""
    if not (child := os.fork()):
        operations = itertools.count()

        def hook(event, arguments):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and next(operations) == at:
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            sys.addaudithook(hook)
            save(root, 2, Retention(last=1))
            os._exit(int(next(operations) > at))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("how", ["kill", "full disk"])
def test_an_interruption_anywhere_leaves_a_whole_checkpoint(tmp_path, how):
    outcomes = set()
    for at in itertools.count():
        (root := tmp_path / str(at)).mkdir()
        save(root, 1)
        got_through = interrupted_save(root, at, how)
        checkpoint, skipped = Store(root).latest()
        for role in "actor", "critic":
            assert (checkpoint.folder / role / "weights").read_text() == f"{role} at {checkpoint.step}"
        assert (root / f"global_step_{(root / LATEST).read_text()}" / MANIFEST).exists()
        assert all("global_step_2" in reason and "did not finish" in reason for reason in skipped)
        outcomes.add((checkpoint.step, len(skipped)))

        Store(root).remove_unfinished()
        save(root, checkpoint.step + 1, Retention(last=1))
        assert steps(root) == [checkpoint.step + 1]
        if got_through:
            break
    assert outcomes == {(1, 0), (1, 1), (2, 0)} and at > 30


@pytest.mark.quick
def test_keeping_one_leaves_one_and_spares_other_peoples_folders(tmp_path):
    for other in "global_step_3", "global_step_old", "notes":
        (tmp_path / other).mkdir()
        (tmp_path / other / "data.pt").touch()
    for step in 8, 9, 10:
        save(tmp_path, step, Retention(last=1))
    assert steps(tmp_path) == [3, 10] and (tmp_path / LATEST).read_text() == "10"
    assert len(list(tmp_path.glob("*/data.pt"))) == 3


@pytest.mark.quick
def test_pruning_spares_linked_checkpoints_and_added_files(tmp_path):
    for name in "old", "new":
        (tmp_path / name).mkdir()
    save(tmp_path / "old", 1)
    (tmp_path / "new/global_step_1").symlink_to(tmp_path / "old/global_step_1")
    save(tmp_path / "new", 2, Retention(last=1))
    (tmp_path / "new/global_step_2/converted").mkdir()
    save(tmp_path / "new", 3, Retention(last=1))
    assert Store(tmp_path / "old").latest()[0].step == 1
    assert os.listdir(tmp_path / "new/global_step_2") == ["converted"]


@pytest.mark.quick
@pytest.mark.parametrize(("highest", "kept"), [(True, [2, 3]), (False, [1, 3])])
def test_the_best_is_kept_beside_the_last(tmp_path, highest, kept):
    for step, score in enumerate([0.2, 0.6, 0.4], 1):
        save(tmp_path, step, Retention(1, "score", highest), score)
    assert steps(tmp_path) == kept and (tmp_path / BEST).read_text() == str(kept[0])


@pytest.mark.quick
def test_damage_after_publishing_is_named_and_never_counts_as_kept(tmp_path):
    for step in 1, 2, 3:
        save(tmp_path, step)
    (tmp_path / "global_step_3/actor/weights").write_text("cut")
    (tmp_path / "global_step_2/critic/weights").unlink()
    Store(tmp_path).tidy(Retention(last=1))
    checkpoint, (cut, missing) = Store(tmp_path).latest()
    assert checkpoint.step == 1
    assert "global_step_3/actor/weights is cut off" in cut and "global_step_2/critic/weights is missing" in missing


@pytest.mark.quick
def test_a_later_format_is_refused_and_not_skipped(tmp_path):
    save(tmp_path, 1)
    manifest = tmp_path / "global_step_1" / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match="format 2, from a later megaflow"):
        Store(tmp_path).latest()
