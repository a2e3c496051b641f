"""Run a function on several ranks, forked from a process that has imported Megatron once."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

multiprocessing.set_forkserver_preload(["megaflow.engines.megatron.engine", "tests.training.harness"])
_IMPORTS_S = 180  # a rank on a GPU cannot be forked, and eight of them may share two cores


def run_ranks(world, function, *args, timeout=120):
    """The result of each rank. Ranks run on GPUs, over NCCL, where those are visible."""
    on_gpu = torch.cuda.is_available()
    if on_gpu and torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    timeout += _IMPORTS_S * on_gpu
    context = multiprocessing.get_context("spawn" if on_gpu else "forkserver")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(world)]
        processes = [
            context.Process(target=_rank, args=(rank, world, folder, writer, timeout, function, args))
            for rank, (_, writer) in enumerate(pipes)
        ]
        try:
            for process, (_, writer) in zip(processes, pipes, strict=True):
                process.start()
                writer.close()
            return _collect([reader for reader, _ in pipes], time.monotonic() + timeout)
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()


def _collect(readers, deadline):
    results = {}
    while pending := [reader for reader in readers if reader not in results]:
        ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
        assert ready, f"ranks {[readers.index(reader) for reader in pending]} did not finish in time"
        for reader in ready:
            failure, results[reader] = pickle.loads(reader.recv_bytes())
            assert not failure, f"rank {readers.index(reader)} failed:\n{failure}"
    return [results[reader] for reader in readers]


def _rank(rank, world, folder, writer, timeout, function, args):
    faulthandler.dump_traceback_later(timeout - 2)
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if torch.cuda.is_available():
        torch.cuda.set_device(rank)
    try:
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world)
        outcome = None, function(*args)
    except BaseException:
        outcome = traceback.format_exc(), None
    writer.send_bytes(pickle.dumps(outcome))
    time.sleep(timeout)  # others may still be reading from this rank; the parent ends it
