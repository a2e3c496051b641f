"""Runs commands through `launch/null-gpu.sh` from a test, whose own process sees no GPU."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAUNCHER = ROOT / "launch/null-gpu.sh"


def on_null_gpu(*command, cwd=ROOT, timeout=580, fails=False, **variables):
    """Returns what the command printed. It has to succeed, or if it `fails` to fail, and then stderr is included."""
    hidden = {"CUDA_VISIBLE_DEVICES", "RAY_ADDRESS"}
    inherited = {name: value for name, value in os.environ.items() if name not in hidden}
    finished = subprocess.run(
        [LAUNCHER, *map(str, command)],
        cwd=cwd,
        env=inherited | {"NULL_GPU_PYTHON": sys.executable} | variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert bool(finished.returncode) == fails, finished.stdout[-10_000:] + finished.stderr[-10_000:]
    return finished.stdout + finished.stderr if fails else finished.stdout


def pytest_on_null_gpu(*arguments, **options):
    """Runs tests that are marked `gpu`. A test that skips there, or a choice of no tests, is a failure."""
    command = ["python", "-m", "pytest", "-m", "gpu", "-q", "-p", "no:cacheprovider", "-W", "ignore", "--tb=short"]
    output = on_null_gpu(*command, "--show-capture=no", *arguments, **options)
    assert "skipped" not in output.splitlines()[-1], output
