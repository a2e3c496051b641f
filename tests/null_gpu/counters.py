"""What this process has asked of the null GPU, in either mode.

with counting() as used:
    engine.backward(...)
assert used.waits <= 2
"""

import contextlib
import ctypes
import os


class Counters(ctypes.Structure):
    """Totals over all threads and devices of this process."""

    _fields_ = (
        ("launches", ctypes.c_long),  # kernels, products, copies, fills and groups of collectives
        ("uncomputed_launches", ctypes.c_long),  # those whose outputs nothing wrote
        ("waits", ctypes.c_long),  # for a stream, an event or the device
        ("pageable_copies", ctypes.c_long),  # from or to host memory that is not pinned
        ("bytes_to_device", ctypes.c_long),
        ("bytes_to_host", ctypes.c_long),
        ("pinned_bytes", ctypes.c_long),  # held now
        ("contexts", ctypes.c_long),  # devices on which the process has one
    )

    def as_dict(self):
        return {name: getattr(self, name) for name, _ in self._fields_}

    def __repr__(self):
        return f"Counters({self.as_dict()})"


def is_null_gpu():
    return "NULL_GPU_MODE" in os.environ


def is_counting():
    return os.environ.get("NULL_GPU_MODE") == "count"


def read_counters():
    """Returns the totals since the process began."""
    return Counters.from_buffer_copy(Counters.in_dll(ctypes.CDLL("libcuda.so.1"), "null_gpu_counters"))


@contextlib.contextmanager
def counting():
    """Yields counters that, after the block, hold what it added."""
    added = Counters()
    before = read_counters()
    yield added
    for name, total in read_counters().as_dict().items():
        setattr(added, name, total - getattr(before, name))
