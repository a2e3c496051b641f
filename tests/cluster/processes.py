"""Find the processes that a test started, however far they have strayed, and wait for things to happen."""

import contextlib
import os
import shutil
import tempfile
import time
import uuid
from pathlib import Path

import psutil


def wait_for(condition, seconds, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(0.1)
    return result


class Marked:
    """Processes started with `environment`, and their descendants. Any that is left at the end is killed."""

    def __init__(self):
        self._mark, self.folder = uuid.uuid4().hex, Path(tempfile.mkdtemp(dir="/tmp"))  # short, for sockets
        # Ray's process titles overwrite the environment unless told not to.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environment = inherited | {"TEST_MARK": self._mark, "SPT_NOENV": "1", "TMPDIR": str(self.folder)}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def ray_folders(self):
        return list(self.folder.glob("mf-*"))

    def alive(self):
        return [
            process
            for process in psutil.process_iter(["environ", "status", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_MARK") == self._mark and process.info["status"] != "zombie"
        ]

    def survivors_after(self, seconds):
        deadline = time.monotonic() + seconds
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.2)
        return [process.info["cmdline"] for process in self.alive()]

    def named(self, text):
        return [process for process in self.alive() if text in " ".join(process.info["cmdline"] or ())]
