"""Find the files behind a data key's value: a file, a glob, a folder, or a data set on the Hugging Face Hub."""

import functools
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megaflow.data.folders import saved_files, shard_files
from megaflow.data.formats import format_of
from megaflow.data.reasoning_gym import names_task
from megaflow.errors import UserError

_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:(?::(?P<subset>[^:/]+))?:(?P<split>[^:/]+))?")
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*")


class RowSource(NamedTuple):
    """Files whose rows are numbered together. There are several only in a table that `datasets` wrote."""

    name: str  # as messages call it
    files: list[Path]
    folder: Path | None = None  # the folder of shards that was searched for them


def find_sources(key: str, patterns: Any) -> Iterator[RowSource]:
    for pattern in patterns if isinstance(patterns, list) else [patterns]:
        if names_task(pattern):  # its rows are in no file
            continue
        try:
            yield from _sources(str(pattern))
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
        except OSError as error:
            raise UserError(f"{key}: cannot read {pattern}: {error}") from None


def _sources(pattern: str) -> list[RowSource]:
    if pattern.startswith(_HUB_PREFIX):
        return [_hub_source(pattern)]
    if not pattern.strip():  # as a path, it would be the working folder
        raise UserError("no file matches an empty path")
    path = Path(os.path.expanduser(pattern))
    if os.path.exists(path):
        return _local_sources(path)
    folder, _, split = str(path).rpartition(":")
    if os.path.isdir(folder):
        return _local_sources(Path(folder), split)
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))
    if matches:
        parents = {match.parent for match in matches}  # `**` matches a folder as well as what is in it
        return [source for match in matches if match not in parents for source in _local_sources(match)]
    hub = _HUB_NAME.fullmatch(pattern)
    if hub is None or format_of(Path(hub["name"])):
        raise UserError(f"no file matches {pattern}")
    if os.path.isdir(path.parts[0]):
        hint = f"; for the data set on the Hugging Face Hub, write {_HUB_PREFIX}{pattern}" if hub["split"] else ""
        raise UserError(f"no file matches {pattern}{hint}")
    return [_hub_source(pattern)]


def _local_sources(path: Path, split: str | None = None) -> list[RowSource]:
    if not path.is_dir():
        return [RowSource(str(path), [path])]
    saved = saved_files(path, split)
    if saved is not None:
        return [RowSource(f"{path}:{split}" if split else str(path), saved)]
    return [RowSource(str(file), [file], path) for file in shard_files(path, split)]


@functools.cache  # so that a command asks the Hub once, and reads one revision throughout
def _hub_source(pattern: str) -> RowSource:
    hub = _HUB_NAME.fullmatch(pattern.removeprefix(_HUB_PREFIX))
    if hub is None or not hub["split"]:
        raise UserError(
            f"no file matches {pattern}; a data set on the Hugging Face Hub is named with its split, "
            "as ORG/NAME:SPLIT or ORG/NAME:SUBSET:SPLIT"
        )
    if not _SPLIT_NAME.fullmatch(hub["split"]) or hub["split"] == "all":
        raise UserError(f"{pattern} should end in the name of one whole split; give several as a list")
    import datasets

    try:
        loaded = datasets.load_dataset(
            _HUB_PREFIX + hub["name"], hub["subset"], split=hub["split"], keep_in_memory=False
        )
    except Exception as error:  # the Hub's client and each format's reader raise classes of their own
        reason = " ".join(str(error).split())
        raise UserError(f"no file matches {pattern}, and the Hugging Face Hub did not supply it: {reason}") from None
    return RowSource(pattern, [Path(entry["filename"]) for entry in loaded.cache_files])
