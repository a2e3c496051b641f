"""The keys under `global_profiler`, and those under a role's `profiler`."""

from dataclasses import dataclass

from megaflow.config.schema.key import count, key

TRACE = "torch"
SNAPSHOT = "torch_memory"


@dataclass(frozen=True)
class SnapshotOptions:
    trace_alloc_max_entries: int = count(100_000, "A snapshot keeps this many of the latest allocations and frees")


@dataclass(frozen=True)
class GlobalToolOptions:
    torch_memory: SnapshotOptions = SnapshotOptions()


@dataclass(frozen=True)
class GlobalProfilerConfig:
    tool: str | None = key(
        None,
        "The [profiler](tracking.md#profiling) writes traces with `torch`, and memory snapshots with `torch_memory`",
        unset="`torch`",
    )
    steps: tuple[int, ...] | None = key(None, "These steps are profiled, in each role whose `profiler.enable` is on")
    save_path: str | None = key(None, "The files go into this folder", unset="`profile/` in the run folder")
    global_tool_config: GlobalToolOptions = GlobalToolOptions()


@dataclass(frozen=True)
class TraceOptions:
    contents: tuple[str, ...] | None = key(
        None, "A trace also records `memory`, `shapes` or `stack` if the list names them"
    )


@dataclass(frozen=True)
class ToolOptions:
    torch: TraceOptions = TraceOptions()


@dataclass(frozen=True)
class ProfilerConfig:
    enable: bool = key(False, "This role is profiled in the steps of `global_profiler.steps`")
    tool: str | None = key(None, "This role is profiled with this tool", unset="`global_profiler.tool`")
    ranks: tuple[int, ...] | None = key(None, "These ranks of the role's pool are profiled", unset="the first")
    all_ranks: bool = key(False, "Every rank of the role is profiled")
    tool_config: ToolOptions = ToolOptions()
