"""The null GPU ends a process that unmaps, frees or hands over memory on which work may be unfinished."""

import pytest

from tests.emulated.launcher import on_null_gpu
from tests.support.runs import tiny_overrides

# Through CUDA's own interface, since importing PyTorch would take longer than all of these together.
PRELUDE = """
import ctypes, os
from ctypes import byref, c_size_t, c_void_p as pointer

cuda, driver = ctypes.CDLL("libcudart.so.13"), ctypes.CDLL("libcuda.so.1")
size = c_size_t(2 << 20)
first, second, event, mapped, owned = (pointer() for _ in range(5))
cuda.cudaStreamCreate(byref(first)), cuda.cudaStreamCreate(byref(second)), cuda.cudaEventCreate(byref(event))
driver.cuMemAddressReserve(byref(mapped), size, 0, None, 0), driver.cuMemMap(mapped, size, 0, None, 0)
cuda.cudaMalloc(byref(owned), size)

def write(start, stream=first, offset=0):
    cuda.cudaMemsetAsync(pointer(start.value + offset), 1, c_size_t(100), stream)

def read(start):
    cuda.cudaMemcpyAsync(mapped, start, c_size_t(100), 3, first)

def unmap():
    driver.cuMemUnmap(mapped, size)

class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 64)]

handle = Handle()
cuda.cudaIpcGetMemHandle(byref(handle), owned)

def in_other_process(work):
    '''It is still alive when this returns, unless the null GPU has ended it.'''
    done, alive = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(alive[1])
        opened = pointer()
        cuda.cudaIpcOpenMemHandle(byref(opened), handle, 0)
        work(opened)
        os.write(done[1], b"!"), os.read(alive[0], 1), os._exit(0)
    os.close(done[1])
    assert os.read(done[0], 1)
"""
BEHIND_THE_FIRST = "cuda.cudaEventRecord(event, first); cuda.cudaStreamWaitEvent(second, event, 0)"
UNMAPPED = "memory is unmapped while work"


@pytest.mark.parametrize(
    ("program", "report"),
    [
        ("write(mapped); unmap()", UNMAPPED),
        ("write(mapped); cuda.cudaDeviceSynchronize(); unmap()", None),
        ("write(mapped); cuda.cudaStreamSynchronize(second); unmap()", UNMAPPED),
        (f"write(mapped); {BEHIND_THE_FIRST}; cuda.cudaStreamSynchronize(second); unmap()", None),
        (f"{BEHIND_THE_FIRST}; write(mapped); cuda.cudaEventSynchronize(event); unmap()", UNMAPPED),
        ("write(owned); in_other_process(write)", "shared memory is used while another"),
        ("write(owned); cuda.cudaStreamSynchronize(first); in_other_process(write)", None),
        ("write(owned); in_other_process(lambda start: write(start, offset=100))", None),
        ("in_other_process(write); write(owned)", "shared memory is used while another"),
        ("read(owned); in_other_process(read)", None),
        ("write(owned); in_other_process(read)", "shared memory is used while another"),
        ("in_other_process(read); write(owned)", "shared memory is used while another"),
        ("in_other_process(read); cuda.cudaFree(owned)", "shared memory is freed while another"),
        ("in_other_process(write); cuda.cudaFree(owned)", "shared memory is freed while another"),
        ("in_other_process(lambda start: (write(start), cuda.cudaIpcCloseMemHandle(start)))", "is closed while work"),
        ("in_other_process(lambda start: (write(start), cuda.cudaDeviceSynchronize())); cuda.cudaFree(owned)", None),
    ],
)
def test_a_missing_wait_is_reported(program, report):
    output = on_null_gpu("python", "-c", f"{PRELUDE}\n{program}\nprint('ended')", fails=bool(report))
    assert (report or "ended") in output


READ_TOO_EARLY = """
import torch
on_host = torch.arange(2.0, device="cuda").to("cpu", non_blocking=True)
print(on_host.tolist(), end=" ")
torch.cuda.synchronize()
print(on_host.tolist())
"""


def test_a_download_arrives_only_when_the_host_has_waited():
    assert on_null_gpu("python", "-c", READ_TOO_EARLY) == "[nan, nan] [0.0, 1.0]\n"


FORGETS_A_WAIT = """
from megaflow.extend import flow
from megaflow.flows.rl import rl
from tests.support.runs import on_workers


@flow(rl.roles)
def hasty(run):
    def forget(worker):
        from megaflow.weights import transfer

        transfer.wait = lambda works, device: None

    on_workers(run.actor, forget)
    run.rollout.load_weights(run.actor).result()
"""


@pytest.mark.slow
def test_a_trainer_that_hands_the_inbox_over_without_waiting_is_reported(tiny, tmp_path):
    (tmp_path / "hasty.py").write_text(FORGETS_A_WAIT)
    keys = tiny_overrides(tiny("qwen3", hidden_size=256, head_dim=64, num_hidden_layers=1), tmp_path)
    keys += [f"flow={tmp_path / 'hasty.py'}:hasty", "trainer={device:cuda,n_gpus_per_node:1}"]
    assert "ready in" in on_null_gpu("python", "-m", "megaflow", "train", *keys, fails=True)
    assert "race: shared memory is used while another" in (tmp_path / "run/logs/rollout-0.log").read_text()
