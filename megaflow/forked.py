"""Try users' code in a child process, which can be ended if it hangs and leaves nothing behind in this one."""

import gc
import multiprocessing
import os
import sys
from collections.abc import Callable

from megaflow.config.secrets import adopt_secrets, hiding_secrets, known_secrets


def in_child[Result](work: Callable[[], Result], timeout_s: float) -> Result:
    """Return the result of `work`. Raises TimeoutError if it is late, and EOFError if its process ends without one."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run() -> None:
        gc.freeze()
        gc.enable()
        os.dup2(2, 1)  # what it prints is no part of a command's output
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        with hiding_secrets():
            writer.send((work(), known_secrets()))  # users' files may have named further ones

    child = context.Process(target=run)
    gc.disable()  # a child that collected this process's garbage could write to its sockets, such as Ray's
    try:
        child.start()
    finally:
        gc.enable()
    writer.close()
    try:
        if not reader.poll(timeout_s):
            raise TimeoutError(f"no answer in {timeout_s:g} s")
        result: Result
        result, secrets = reader.recv()
        adopt_secrets(secrets)
        return result
    finally:
        child.kill()
        child.join()
