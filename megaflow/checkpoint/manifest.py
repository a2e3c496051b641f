"""The manifest that publishes a checkpoint folder. It is written last, so a folder that has one is whole."""

import json
from pathlib import Path
from typing import Any

from megaflow.atomic import flush, write_atomically
from megaflow.errors import UserError

FORMAT_VERSION = 1
MANIFEST = "megaflow.json"
# Inside a role's folder.
TENSORS = "dist_ckpt"
COMPANIONS = "huggingface"


class DamagedCheckpoint(UserError):
    pass


def publish(folder: Path, facts: dict[str, Any]) -> None:
    """List the folder's files with their sizes, once all of them are on disk."""
    paths = sorted(path for path in folder.rglob("*") if not path.name.startswith(".") or path.parent != folder)
    for path in paths:
        flush(path)
    files = {str(path.relative_to(folder)): path.stat().st_size for path in paths if path.is_file()}
    write_atomically(
        folder / MANIFEST, json.dumps({"format_version": FORMAT_VERSION, **facts, "files": files}, indent=1)
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    """Also checks that every file is there at its full size."""
    try:
        manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        version, files = int(manifest["format_version"]), dict(manifest["files"])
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
