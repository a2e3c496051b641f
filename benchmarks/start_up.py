"""From the command to its first step, beside the bare import of SGLang's scheduler.

Run `.venv/bin/python benchmarks/start_up.py`.
"""

import subprocess
import sys
import tempfile
import time
from statistics import median

import psutil
from runs import STEADY, TRAIN

# The least that makes it importable without a driver. The interpreter's slow shutdown is no part of an import.
IMPORT = """
import os, sys
os.environ["SGLANG_PLATFORM"], sys.modules["megatron"] = "megaflow_cpu", None
import sglang.srt.managers.scheduler
os._exit(0)
"""


def bare_import() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", IMPORT], check=True, capture_output=True)
    return time.perf_counter() - began


def until_ready() -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*TRAIN, *STEADY, "trainer.total_training_steps=1", f"trainer.default_local_dir={folder}"]
        began = time.perf_counter()
        with subprocess.Popen([*command, "data.max_response_length=2"], stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout or ():
                if line.startswith("starting"):
                    checked = time.perf_counter() - began
                elif line.startswith("ready"):
                    ready = time.perf_counter() - began
                    processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
                    busy = sum(sum(process.cpu_times()[:2]) for process in processes)
    print(f"checks {checked:.1f} s, Ray and the roles {ready - checked:.1f} s; {busy:.0f} CPU seconds")
    return ready


def main() -> None:
    bare, ready = map(median, zip(*((bare_import(), until_ready()) for _ in range(3)), strict=True))
    print(f"{ready:.1f} s to the first step; the import takes {bare:.1f} s: {ready / bare:.2f} times")


if __name__ == "__main__":
    main()
