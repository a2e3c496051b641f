"""Tell a full disk from other failures. Libraries report it in many ways, and PyTorch's writer does not name it."""

import errno
import os
import tempfile
from pathlib import Path

_NO_ROOM = errno.ENOSPC, errno.EDQUOT
_PROBE_BYTES = 1 << 20


def full_disk_fault(error: Exception, run_folder: Path) -> str | None:
    """Return a message that names the disk, if the run folder's has no room."""
    reason = _failed_probe(run_folder)
    is_of_export = ".final.partial" in str(error) or ".adapter.partial" in str(error)
    if reason is None and is_of_export:  # a failed export has freed its room again
        reason = next((os.strerror(code) for code in _NO_ROOM if os.strerror(code) in str(error)), None)
    if reason is None:
        return None
    folder = run_folder.resolve()
    mount = next(path for path in (folder, *folder.parents) if path.is_mount())
    return (
        f"the disk at {mount}, which holds {run_folder}, is full ({reason}). "
        "Make room there and run the command again; trainer.max_actor_ckpt_to_keep limits the checkpoints"
    )


def _failed_probe(folder: Path) -> str | None:
    """Return why a write fails for want of room, if it does.

    A quota does not show in the disk's free space, so this tries a write.
    """
    try:
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(os.urandom(_PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return error.strerror if error.errno in _NO_ROOM else None
    return None
