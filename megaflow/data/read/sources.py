"""Find the files behind a data key's value: a file, a glob, a folder, or a data set on the Hugging Face Hub."""

import functools
import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megaflow.data.read.formats import KNOWN_ENDINGS, format_of, without_format
from megaflow.data.read.reasoning_gym import names_task
from megaflow.errors import UserError

_STATE = "state.json"
_SPLITS = "dataset_dict.json"
_METADATA = re.compile(
    r"readme|licen[cs]e|(dataset[-_])?(infos?|dict|meta|metadata|config|state|stats|statistics|summary|schema|index)"
    r"|manifest|croissant|.*[._](meta|metadata|stats|manifest)",
    re.IGNORECASE,
)
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".lz4", ".br", ".gz", ".zst", ".bz2", ".xz")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(train|training|test|testing|eval|evaluation|val|valid|validation|dev|holdout|heldout)(?:set)?(?![a-z])"
)
_HUB_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")
_HUB_PREFIX = "hf://datasets/"
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?:(?::(?P<subset>[^:/]+))?:(?P<split>[^:/]+))?")
_SPLIT_NAME = re.compile(r"\w+(\.\w+)*")


def saved_files(folder: Path, split: str | None) -> list[Path] | None:
    """Return the files of a folder that `save_to_disk` wrote, or None if it is another kind of folder."""
    if (folder / _SPLITS).is_file():
        try:
            splits = [str(name) for name in json.loads((folder / _SPLITS).read_bytes())["splits"]]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{folder / _SPLITS} is damaged") from None
        return _listed_files(folder / _chosen(folder, splits, split))
    if not _is_saved(folder):
        return None
    if split is not None:
        raise UserError(f"{folder} holds one data set and no splits; leave out ':{split}'")
    return _listed_files(folder)


def shard_files(folder: Path, split: str | None) -> list[Path]:
    """Return the data files in and below a folder that belong to one split, in the order of their names."""
    by_split: dict[str, list[Path]] = defaultdict(list)
    for path in sorted(_data_files(folder)):
        by_split[_split_of(path.relative_to(folder))].append(path)
    if not by_split:
        raise UserError(f"{folder} has no data files, which end in one of {KNOWN_ENDINGS}")
    if "" in by_split and split is None and len(by_split) > 1:
        named = ", ".join(name for name in by_split if name)
        raise UserError(
            f"{folder} has files of the split(s) {named}, and others such as {by_split[''][0].name}; "
            f"name a split, as in {folder}:{max(by_split)}, or name the files with a glob"
        )
    files = by_split[_chosen(folder, list(by_split), split)]
    _refuse_copies(files)
    return files


def _chosen(folder: Path, splits: list[str], split: str | None) -> str:
    named = [name for name in splits if name]
    if split is None:
        if len(splits) == 1:
            return splits[0]
        example = "train" if "train" in named or not named else named[0]
        raise UserError(f"{folder} holds the splits {', '.join(named)}; name one, as in {folder}:{example}")
    if split not in named:
        others = f"only {', '.join(named)}" if named else "and its files name none"
        raise UserError(f"{folder} has no split {split!r}, {others}")
    return split


def _is_saved(folder: Path) -> bool:
    return (folder / _STATE).is_file() and any(folder.glob("*.arrow"))


def _listed_files(folder: Path) -> list[Path]:
    """Return the files that a saved data set lists. Beside them may lie what `map` and `filter` have cached."""
    try:
        # `load_from_disk` would tell the same, but importing `datasets` takes seconds.
        return [folder / entry["filename"] for entry in json.loads((folder / _STATE).read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / _STATE} is damaged") from None


def _data_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in above:  # a link that leads back up
        return
    if _is_saved(folder):
        yield from _listed_files(folder)
        return
    for path in folder.iterdir():
        if path.name.startswith((".", "_")):  # Spark and Arrow mark their own files with the second
            continue
        if os.path.isdir(path):
            yield from _data_files(path, (*above, folder.resolve()))
        elif format_of(path):
            if not _is_metadata(path):
                yield path
        elif path.suffix.lower() in _ARCHIVES:
            raise UserError(f"{path} may hold rows, but cannot be read; unpack it, or name the files with a glob")


def _is_metadata(path: Path) -> bool:
    name = without_format(path).name
    if format_of(path) == ".json":
        return bool(_METADATA.fullmatch(name))
    return name.lower() in ("metadata", "manifest")


def _split_of(relative: Path) -> str:
    """Return the split that a file's name or folders give, or "" if they give none."""
    name = without_format(relative).name
    shard = _HUB_SHARD.fullmatch(name)
    if shard and _SPLIT_WORD.match(name):
        return shard[1]  # train_sft and train_gen are two splits
    for part in name, *reversed(relative.parent.parts):
        words = _SPLIT_WORD.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", part).lower())
        if words:
            return words[-1]
    return ""


def _refuse_copies(files: list[Path]) -> None:
    """Refuse what is likely to be the same rows twice: one shard in two formats, or one split of two subsets."""
    seen: dict[Path, Path] = {}
    for path in files:
        other = seen.setdefault(without_format(path), path)
        if other != path:
            raise UserError(f"{other} and {path.name} may hold the same rows; name the files to read with a glob")
    subsets = sorted({path.parent for path in files if _split_of(Path(path.name))})
    if len(subsets) > 1:
        raise UserError(f"{subsets[0]} and {subsets[1]} both hold this split; name one of them, or list both")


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
