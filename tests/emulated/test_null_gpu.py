"""The null GPU itself: its launcher, its counters, and that it computes what a GPU would."""

import json
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.emulated.launcher import LAUNCHER, ROOT, on_null_gpu, pytest_on_null_gpu

SEE_CARDS = """
import ctypes, json
runtime = ctypes.CDLL("libcudart.so.13")
count = ctypes.c_int()
runtime.cudaGetDeviceCount(ctypes.byref(count))
buses = [ctypes.create_string_buffer(16) for _ in range(count.value)]
for device, bus in enumerate(buses):
    runtime.cudaDeviceGetPCIBusId(bus, 16, device)
print(json.dumps([int(bus.value.split(b":")[1], 16) - 1 for bus in buses]))
"""
COUNT_WORK = """
import json, torch
from null_gpu.counters import counting
values = torch.ones(1000, device="cuda")
with counting() as used:
    pinned = torch.ones(1024).pin_memory()
    pinned.to("cuda", non_blocking=True)
    total = (values + values).sum().item()
print(json.dumps([total, used.as_dict()]))
"""
FILL_A_CARD = """
import resource, torch
most = torch.ones(70 << 30, dtype=torch.uint8, device="cuda").add_(1)
try:
    torch.empty(20 << 30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
"""


@pytest.mark.parametrize(
    ("visible", "cards"),
    [(None, list(range(8))), ("", []), ("5,2", [5, 2]), ("1,9,2", [1]), ("GPU-03000000,0", [3, 0])],
)
def test_it_honours_cuda_visible_devices(visible, cards):
    variables = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    assert json.loads(on_null_gpu("python", "-c", SEE_CARDS, **variables)) == cards


def test_two_launchers_build_at_once_and_run_in_the_callers_folder(tmp_path):
    shutil.copytree(ROOT / "tests/null_gpu", tmp_path / "copy/tests/null_gpu")
    shutil.copytree(ROOT / "launch", tmp_path / "copy/launch")
    command = ["env", f"NULL_GPU_PYTHON={sys.executable}", "copy/launch/null-gpu.sh", "sh", "-c", "pwd; exit 7"]
    with ThreadPoolExecutor() as threads:
        runs = threads.map(lambda _: subprocess.run(command, cwd=tmp_path, capture_output=True, text=True), range(2))
        assert [(run.returncode, run.stdout, run.stderr) for run in runs] == [(7, f"{tmp_path}\n", "")] * 2
    assert len(list((tmp_path / "copy/.null_gpu_cache").iterdir())) == 1
    assert not (tmp_path / "copy/.venv").exists()


@pytest.mark.parametrize("words", [[LAUNCHER], ["env", "NULL_GPU_MODE=fast", LAUNCHER, "true"]])
def test_it_explains_a_wrong_call(words):
    refused = subprocess.run(words, capture_output=True, text=True)
    assert refused.returncode == 2
    assert "compute|count" in refused.stderr


@pytest.mark.parametrize(("mode", "total", "uncomputed"), [("compute", 2000, 0), ("count", 0, 2)])
def test_both_modes_count_the_same_work(mode, total, uncomputed):
    counts = dict(launches=4, waits=1, pageable_copies=0, bytes_to_device=4096, bytes_to_host=4, contexts=0)
    counts |= dict(pinned_bytes=4096 + 4, uncomputed_launches=uncomputed)  # `item` reads into pinned memory too
    assert json.loads(on_null_gpu("python", "-c", COUNT_WORK, NULL_GPU_MODE=mode)) == [total, counts]


def test_counting_fills_a_card_without_filling_the_host():
    assert int(on_null_gpu("python", "-c", FILL_A_CARD, NULL_GPU_MODE="count")) < 2 << 30


def test_operators_and_collectives_equal_their_definitions():
    pytest_on_null_gpu("tests/emulated/test_gpu_operators.py", "tests/emulated/test_gpu_collectives.py")


def test_it_is_not_in_the_wheel(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "checkpoints", "build")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        names = wheel.namelist()
        assert "megaflow/engines/megatron/engine.py" in names
        assert not [name for name in names if "null_gpu" in name or b"NULL_GPU" in wheel.read(name)]
