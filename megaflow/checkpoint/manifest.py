"""The manifest that publishes a checkpoint folder. It is written last, so a folder that has one is whole."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megaflow.atomic import flush, write_atomically
from megaflow.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "megaflow.json"
# Inside a role's folder.
TENSORS = "dist_ckpt"
COMPANIONS = "huggingface"
LORA = "lora"  # the fact of a role that holds only adapters
_OWN_CHECKSUM = "manifest_sha256"


class DamagedCheckpoint(UserError):
    pass


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def publish(folder: Path, facts: dict[str, Any], known_checksums: Mapping[Path, str] | None = None) -> None:
    """List the folder's files with their sizes and checksums, once all of them are on disk."""
    paths = sorted(path for path in folder.rglob("*") if not path.name.startswith(".") or path.parent != folder)
    for path in paths:
        flush(path)
    files = {str(path.relative_to(folder)): path.stat().st_size for path in paths if path.is_file()}
    known = dict(known_checksums or {})
    for inner in (path.parent for path in folder.glob(f"*/{MANIFEST}")):
        known |= {inner / name: digest for name, digest in read_manifest(inner).get("sha256", {}).items()}
    checksums = {name: known.get(folder / name) or checksum(folder / name) for name in files}
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files, "sha256": checksums}
    manifest = json.loads(json.dumps(manifest))  # as a reader will see it, with keys that are text
    write_atomically(folder / MANIFEST, json.dumps(manifest | {_OWN_CHECKSUM: _own_checksum(manifest)}, indent=1))


def verify(folder: Path) -> None:
    """Read every file, and compare it with its checksum. A checkpoint without checksums has only its sizes checked."""
    manifest = read_manifest(folder)
    stored = manifest.pop(_OWN_CHECKSUM, None)
    if stored is not None and stored != _own_checksum(manifest):
        raise DamagedCheckpoint(f"{folder / MANIFEST} is damaged: it does not match its checksum")
    checksums = manifest.get("sha256", {})
    paths = [folder / name for name in checksums]
    with ThreadPoolExecutor() as readers:
        for path, found, expected in zip(paths, readers.map(checksum, paths), checksums.values(), strict=True):
            if found != expected:
                raise DamagedCheckpoint(f"{path} is damaged: it does not match its checksum")


def _own_checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def read_manifest(folder: Path) -> dict[str, Any]:
    """Return a folder's manifest, once every file that it lists is known to be there at its full size."""
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
        files = dict(manifest["files"])
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{folder} has no {MANIFEST}, so its save did not finish") from None
    except (ValueError, KeyError, TypeError):
        raise DamagedCheckpoint(f"{folder / MANIFEST} is damaged") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{folder} is in format {version}, from a later megaflow; this one reads up to {FORMAT_VERSION}"
        )
    for name, size in files.items():
        if not (folder / name).is_file():
            raise DamagedCheckpoint(f"{folder / name} is missing")
        if (found := (folder / name).stat().st_size) != size:
            raise DamagedCheckpoint(f"{folder / name} is cut off or changed: it has {found} bytes, not {size}")
    return manifest
