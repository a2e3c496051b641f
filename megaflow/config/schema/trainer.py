"""The keys under `trainer` and `placement`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key


@dataclass(frozen=True)
class PlacementConfig:
    pools: dict[str, Any] = key({}, "Named [pools](placement.md#pools) of devices. Without any, all roles share one")
    roles: dict[str, Any] = key({}, "Each role's pool")
    timeout_s: float | None = key(
        None,
        "How long to wait for the devices",
        above=0,
        unset="120, or 10 if the cluster has too few",
        read_by=["generate"],
    )


@dataclass(frozen=True)
class TrainerConfig:
    project_name: str = key("megaflow", "Names the default run folder")
    experiment_name: str = key("run", "Names the default run folder")
    default_local_dir: str = key("checkpoints/${trainer.project_name}/${trainer.experiment_name}", "The run folder")
    logger: tuple[str, ...] = key(
        ("console",),
        "Where [metrics](tracking.md) go besides `metrics.jsonl`",
        among=("console", "file", "tensorboard", "wandb"),
    )
    rollout_data_dir: str | None = key(None, "A folder for every step's training samples, as `<step>.jsonl`")
    validation_data_dir: str | None = key(None, "Likewise for a copy of the validation samples")
    device: str = key(
        "auto", "`auto` is `cuda` where the driver sees a GPU", among=("auto", "cuda", "cpu"), read_by=["generate"]
    )
    nnodes: int = count(1, "Nodes", read_by=["generate"])
    n_gpus_per_node: int | None = count(
        None,
        "On a CPU it counts ranks, whatever the cores",
        unset="all GPUs here, or the fewest ranks that fit",
        read_by=["generate"],
    )
    gpu_memory_gb: float | None = key(
        None, "A card's memory in GiB, for the [plan](planning.md)", above=0, unset="that of the GPUs here, or 80"
    )
    seed: int = key(
        0,
        "Of the data's order, the sampling, and `random`, NumPy and torch",
        least=0,
        below=2**31,
        read_by=["generate"],
    )
    total_epochs: int = count(30, "Passes over the training data")
    total_training_steps: int | None = count(None, "Overrides the epochs")
    critic_warmup: int = key(0, "The first step in which the actor trains; steps count from 1", least=0)
    val_before_train: bool = key(True, "Validate first")
    val_only: bool = key(False, "[Validate](training.md#validating-alone) the model or a checkpoint, and train nothing")
    test_each_epoch: bool = key(False, "Unless `test_freq` is set, validate after each epoch's worth of steps")
    test_freq: int = key(-1, "Validate every so many steps. The last step always validates", least=-1)
    save_freq: int = key(
        -1, "Save a [checkpoint](checkpoints.md) every so many steps, and after the last; -1 is off", least=-1
    )
    save_each_epoch: bool = key(False, "Unless `save_freq` is set, save after each epoch's worth of steps")
    stop_after_step: int | None = count(None, "Save and exit with status 0 after that step; the schedule is unchanged")
    resume_mode: str = key("auto", "Which checkpoint to go on from", among=("auto", "disable", "resume_path"))
    resume_from_path: str | None = key(None, "A `global_step_N` folder, for `resume_path`")
    max_actor_ckpt_to_keep: int | None = count(None, "How many of the latest checkpoints stay, whole", unset="all")
    best_metric: str | None = key(None, "Also keep the checkpoint with the best of this validation metric")
    best_mode: str = key("max", "Which end is best", among=("max", "min"))
    max_restarts: int = key(0, "How often a run may [restart itself](clusters.md#faults) after a failure", least=0)
    call_timeout_s: float = key(
        3600.0, "The limit for one call to a role's workers, such as an update", above=0, read_by=["generate"]
    )
    env_vars: dict[str, Any] = key(
        {}, "Environment variables for a run's workers, and not for its driver. Those that megaflow sets hold over them"
    )
    max_logprob_gap: float | None = key(
        None, "The [gap](training.md#the-log-prob-gap) that stops a run", above=0, unset="0.001 in fp32, 0.15 in bf16"
    )
    rollouts_from: str | None = key(
        None, "Train on the [rollouts](tracking.md#saved-rollouts) that a run saved in this folder, with no sampler"
    )

    @property
    def saves(self) -> bool:
        """Say whether a checkpoint is due at some step, without a signal's asking for one."""
        return self.save_freq > 0 or self.save_each_epoch or self.stop_after_step is not None
