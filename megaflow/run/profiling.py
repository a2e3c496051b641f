"""Have the roles record the steps in `global_profiler.steps`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megaflow.futures import results
from megaflow.preflight.profiling import profiled_roles
from megaflow.preflight.setup import Setup
from megaflow.tracking.console import say
from megaflow.tracking.profiler import ProfileOrder


class Profiling:
    def __init__(self, setup: Setup, run_folder: Path, roles: Mapping[str, Any]) -> None:
        self._keys = setup.config.global_profiler
        self._folder = Path(self._keys.save_path or run_folder / "profile").expanduser().absolute()
        self._profiled = profiled_roles(setup.config, setup.roles)
        self._roles = roles

    def begin_step(self, step: int) -> None:
        if not self._covers(step):
            return
        most_allocations = self._keys.global_tool_config.torch_memory.trace_alloc_max_entries
        begun = []
        for name, keys in self._profiled.items():
            assert keys.tool
            contents = keys.tool_config.torch.contents or ()
            order = ProfileOrder(keys.tool, name, keys.ranks, contents, most_allocations, self._folder_of(step))
            begun.append(self._roles[name].begin_profile(order))
        results(begun)

    def end_step(self, step: int) -> None:
        if self._covers(step):
            results([self._roles[name].end_profile() for name in self._profiled])
            say(f"the profile of step {step} is in {self._folder_of(step)}")

    def _covers(self, step: int) -> bool:
        return bool(self._profiled) and step in (self._keys.steps or ())

    def _folder_of(self, step: int) -> Path:
        return self._folder / f"step_{step}"
