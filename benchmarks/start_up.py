"""From the command to its first step, beside the bare import of SGLang's scheduler.

Run `.venv/bin/python benchmarks/start_up.py`.
"""

import subprocess
import sys
import tempfile
import time

from runs import STEADY, TRAIN, seconds

# As megaflow does on a CPU: without a driver, SGLang cannot be imported otherwise.
IMPORT = "from megaflow.cpu.sglang import prepare_sglang; prepare_sglang(); import sglang.srt.managers.scheduler"


def until_ready() -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [*TRAIN, *STEADY, "trainer.total_training_steps=1", f"trainer.default_local_dir={folder}"]
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
            arrivals = {line.split()[0]: time.perf_counter() - began for line in run.stdout or () if line.strip()}
    print(f"checks done at {arrivals['starting']:.1f} s, ready at {arrivals['ready']:.1f} s")
    return arrivals["ready"]


def main() -> None:
    script = f"import os; {IMPORT}; os._exit(0)"  # the interpreter's slow shutdown is no part of an import
    bare = seconds(lambda: subprocess.run([sys.executable, "-c", script], check=True, capture_output=True), repeats=1)
    ready = min(until_ready() for _ in range(2))
    print(f"{ready:.1f} s to the first step; the import takes {bare:.1f} s: {ready / bare:.2f} times")


if __name__ == "__main__":
    main()
