"""Read pickles and `torch.save` files as plain data. Nothing that a pickle names is imported or called."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from megaflow.errors import UserError
from megaflow.models.files import Tiled

_CONTAINERS = {("collections", "OrderedDict"): OrderedDict, ("torch", "Size"): tuple}
_STORAGES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
}


class Record:
    """Stands in for any class or function, under its name, and only notes what it was given."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _CONTAINERS.get((module, name)) or type(name, (Record,), {})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def unpickle(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()


def kind_of(value: Any) -> str:
    return type(value).__name__


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Report a missing or damaged file by its name. Damage can raise almost any exception in the block."""
    if not path.is_file():
        raise UserError(f"{path} is missing")
    try:
        yield
    except (UserError, PermissionError, MemoryError):
        raise
    except Exception as error:
        raise UserError(f"{path} is cut off or damaged ({kind_of(error)}: {error})") from None


class Archive:
    """What one `torch.save` wrote, as a file or a stretch of one. Use it within `parsing`."""

    def __init__(self, path: Path, start: int = 0, length: int | None = None) -> None:
        self._path = path
        self._storages: dict[str, tuple[int, int]] = {}
        with path.open("rb", buffering=0) as file:
            window = _Window(file, start, path.stat().st_size - start if length is None else length)
            with zipfile.ZipFile(window) as archive:
                entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
                self.content = unpickle(io.BytesIO(archive.read(entries["data.pkl"])))
            for name, entry in entries.items():
                if name.startswith("data/"):
                    if entry.compress_type != zipfile.ZIP_STORED:
                        raise ValueError("it is compressed, which torch.save never does")
                    window.seek(entry.header_offset + 26)  # to the lengths of the entry's name and padding
                    skipped = sum(struct.unpack("<HH", window.read(4)))
                    self._storages[name.removeprefix("data/")] = start + window.tell() + skipped, entry.file_size

    def tensor(self, name: str, record: Any) -> Tiled:
        if kind_of(record) == "_rebuild_parameter":
            record = record.arguments[0]
        if kind_of(record) != "_rebuild_tensor_v2" or record.arguments[0][1].__name__ not in _STORAGES:
            raise UserError(f"{name} in {self._path} is not a tensor of 16-, 32- or 64-bit floats")
        (_, storage, key, *_), offset, shape, strides, *_ = record.arguments
        dtype = _STORAGES[storage.__name__]
        (position, size) = self._storages[key]
        tensor = Tiled.at(self._path, position + offset * dtype.itemsize, tuple(shape), dtype, tuple(strides))
        if min(offset, 0, *shape, *strides) < 0 or any((offset + t.span) * dtype.itemsize > size for t in tensor.tiles):
            raise ValueError(f"{name} reaches beyond its data")
        return tensor


class _Window(io.RawIOBase):
    """A stretch of a file as a file of its own, since a zip archive is read from its end."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file = file
        self._start = start
        self._length = length
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("seek before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._position, 0)
        self._file.seek(self._start + self._position)
        data = self._file.read(left if size < 0 else min(size, left))
        self._position += len(data)
        return data
