"""The keys under `trainer`, `placement` and `global_profiler`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

TRACE = "torch"
SNAPSHOT = "torch_memory"


@dataclass(frozen=True)
class SnapshotOptions:
    trace_alloc_max_entries: int = count(100_000, "Latest allocations and frees kept in a snapshot")


@dataclass(frozen=True)
class GlobalToolOptions:
    torch_memory: SnapshotOptions = SnapshotOptions()


@dataclass(frozen=True)
class GlobalProfilerConfig:
    tool: str | None = key(
        None,
        "The [profiler](tracking.md#profiling): `torch` for traces, `torch_memory` for memory snapshots",
        unset="`torch`",
    )
    steps: tuple[int, ...] | None = key(None, "Steps to profile, in each role with `profiler.enable`")
    save_path: str | None = key(None, "Folder for the profiles", unset="`profile/` in the run folder")
    global_tool_config: GlobalToolOptions = GlobalToolOptions()


@dataclass(frozen=True)
class TraceOptions:
    contents: tuple[str, ...] | None = key(None, "What else a trace records: `memory`, `shapes`, `stack`")


@dataclass(frozen=True)
class ToolOptions:
    torch: TraceOptions = TraceOptions()


@dataclass(frozen=True)
class ProfilerConfig:
    enable: bool = key(False, "Profile this role in `global_profiler.steps`")
    tool: str | None = key(None, "Profiler for this role", unset="`global_profiler.tool`")
    ranks: tuple[int, ...] | None = key(None, "Ranks of the role's pool to profile", unset="the first")
    all_ranks: bool = key(False, "Profile every rank of the role")
    tool_config: ToolOptions = ToolOptions()


@dataclass(frozen=True)
class PlacementConfig:
    pools: dict[str, Any] = key({}, "Named [pools](placement.md#pools) of devices. Without any, all roles share one")
    roles: dict[str, Any] = key({}, "Each role's pool, as `placement.roles.ROLE=POOL`")
    timeout_s: float | None = key(
        None, "Seconds to wait for the devices", above=0, unset="120, or 10 if the cluster has too few"
    )


@dataclass(frozen=True)
class TrainerConfig:
    project_name: str = key("megaflow", "Name of the default run folder's parent, and of the W&B project")
    experiment_name: str = key("run", "Name of the default run folder")
    default_local_dir: str = key(
        "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
        "The [run folder](training.md#the-run-folder), for the config, metrics, checkpoints and model",
    )
    logger: tuple[str, ...] = key(
        ("console",),
        "Where [metrics](tracking.md) go, besides `metrics.jsonl`",
        among=("console", "file", "tensorboard", "wandb"),
    )
    rollout_data_dir: str | None = key(
        None, "Folder for every step's [rollouts](tracking.md#saved-rollouts), as text and tokens"
    )
    validation_data_dir: str | None = key(None, "Folder for a copy of each validation's samples, as `<step>.jsonl`")
    device: str = key("auto", "Device type. `auto` is `cuda` if the driver sees a GPU", among=("auto", "cuda", "cpu"))
    nnodes: int = count(1, "Number of nodes")
    n_gpus_per_node: int | None = count(
        None,
        "GPUs on each node. On a CPU it counts processes, not cores",
        unset="all GPUs here, or the fewest ranks that fit",
    )
    gpu_memory_gb: float | None = key(
        None,
        "GPU memory in GiB that the [plan](planning.md#what-the-plan-chooses) checks and fills",
        above=0,
        unset="that of the GPUs here, or 80",
    )
    seed: int = key(0, "Seed of the data order, the sampling, Python, NumPy and torch", least=0, below=2**31)
    total_epochs: int = count(30, "Passes over the training data")
    total_training_steps: int | None = count(None, "Number of steps. It overrides `total_epochs`")
    critic_warmup: int = key(0, "First step, from 1, in which the actor trains as well as the critic", least=0)
    val_before_train: bool = key(True, "Validate before the first step")
    val_only: bool = key(False, "Only [validate](training.md#validating-alone) the model or a checkpoint")
    test_each_epoch: bool = key(False, "Validate after each epoch's worth of steps, unless `test_freq` is set")
    test_freq: int = key(-1, "Steps between validations. -1 still validates after the last step", least=-1)
    save_freq: int = key(
        -1,
        "Steps between [checkpoints](checkpoints.md), with one after the last. -1 saves only by the clock, on a stop "
        "and on a failure",
        least=-1,
    )
    save_interval_s: float = key(
        1800.0,
        "Seconds without a checkpoint after which one is [saved](checkpoints.md#saving), and kept until the next. 0 "
        "turns this off",
        least=0,
    )
    save_each_epoch: bool = key(False, "Save after each epoch's worth of steps, unless `save_freq` is set")
    stop_after_step: int | None = count(
        None, "Save after this step and exit with status 0. The learning rate schedule stays that of the whole run"
    )
    resume_mode: str = key(
        "auto",
        "Where to [start](checkpoints.md#resuming): the folder's last checkpoint, step 0, or `resume_from_path`",
        among=("auto", "disable", "resume_path"),
    )
    resume_from_path: str | None = key(None, "The `global_step_N` folder for `resume_mode=resume_path`")
    max_actor_ckpt_to_keep: int | None = count(None, "Latest checkpoints to keep, each with all its roles", unset="all")
    best_metric: str | None = key(None, "Also keep the checkpoint that is best by this validation metric")
    best_mode: str = key("max", "Whether `best_metric` should be high or low", among=("max", "min"))
    max_restarts: int = key(0, "Maximum [automatic restarts](clusters.md#faults) after failures", least=0)
    call_timeout_s: float = key(
        3600.0, "Time limit of a call to a role's workers, such as an update, in seconds", above=0
    )
    env_vars: dict[str, Any] = key(
        {}, "Environment variables for the workers, not the driver. megaflow's own take precedence"
    )
    max_logprob_gap: float | None = key(
        None,
        "Limit on the [log-prob gap](training.md#the-log-prob-gap), in each step and when a sampler starts",
        above=0,
        unset="0.001 in fp32, 0.15 in bf16",
    )
    rollouts_from: str | None = key(
        None, "Train on the [saved rollouts](tracking.md#training-on-them-again) in this folder, with no sampler"
    )

    @property
    def saves(self) -> bool:
        """Say whether a checkpoint is due at some step, whatever the clock and signals ask for."""
        return self.save_freq > 0 or self.save_each_epoch or self.stop_after_step is not None
