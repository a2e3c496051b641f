"""The record of each start in a run folder: its config, its identity, and a copy of the users' files."""

import dataclasses
import json
import shutil
from dataclasses import replace
from pathlib import Path

import yaml

from megaflow.atomic import write_atomically
from megaflow.checkpoint.store import Checkpoint
from megaflow.config.saved import to_yaml
from megaflow.config.secrets import scrubbed
from megaflow.errors import UserError
from megaflow.preflight.identity import TRAIN_FILES, Identity
from megaflow.preflight.setup import Setup
from megaflow.tracking.folder import CONFIG_FILE

IDENTITY = "identity"  # in a checkpoint's manifest
_STARTS = "starts"
_IDENTITY_FILE = "identity.json"


def record_start(setup: Setup, run_folder: Path) -> None:
    """Add `starts/<n>/`, and make this start's config the folder's own."""
    config = run_folder / CONFIG_FILE
    if config.exists() and not _starts(run_folder):  # it is the only record of what was here before
        shutil.copyfile(config, _new_start(run_folder) / CONFIG_FILE)
    folder = _new_start(run_folder)
    copied: dict[Path, bytes] = {}
    for file in (file for file in setup.user_files if file.is_source):
        name = file.path.name if file.label in setup.identity.keys else file.label
        copy = folder / "files" / name
        if copied.get(copy, file.content) != file.content:  # two folders have a file of this name
            copy = folder / "files" / str(len(copied)) / name
        copied[copy] = file.content
        copy.parent.mkdir(parents=True, exist_ok=True)
        text = scrubbed(file.content.decode(errors="surrogateescape"))
        copy.write_bytes(text.encode(errors="surrogateescape"))
    write_atomically(folder / _IDENTITY_FILE, json.dumps(dataclasses.asdict(setup.identity), indent=1))
    for path in folder / CONFIG_FILE, config:
        write_atomically(path, to_yaml(setup.config))


def latest_identity(run_folder: Path) -> Identity | None:
    """Return the identity of the folder's latest start, if it has had one."""
    recorded = [start for start in _starts(run_folder) if (start / _IDENTITY_FILE).exists()]
    if not recorded:
        return _of_config(run_folder)
    try:
        return Identity(**json.loads((recorded[-1] / _IDENTITY_FILE).read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{recorded[-1] / _IDENTITY_FILE} is not what megaflow wrote; mend or remove it") from None


def checkpoints_identity(checkpoint: Checkpoint) -> Identity:
    """Return the identity of the start that saved a checkpoint, or as much as its run folder tells of that."""
    if IDENTITY in checkpoint.manifest:
        return Identity(**checkpoint.manifest[IDENTITY])
    run_folder = checkpoint.folder.resolve().parent
    known = _of_config(next(iter(_starts(run_folder)), run_folder)) or Identity({}, is_complete=False)
    checksum = checkpoint.manifest["data"].get("sha256")
    return replace(known, data={TRAIN_FILES: checksum}) if checksum else known


def _of_config(folder: Path) -> Identity | None:
    try:
        return Identity.of_saved_config((folder / CONFIG_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        return None


def _starts(run_folder: Path) -> list[Path]:
    numbered = [path for path in (run_folder / _STARTS).glob("*") if path.name.isdecimal()]
    return sorted(numbered, key=lambda path: int(path.name))


def _new_start(run_folder: Path) -> Path:
    last = max((int(path.name) for path in _starts(run_folder)), default=0)
    folder = run_folder / _STARTS / str(last + 1)
    folder.mkdir(parents=True)
    return folder
