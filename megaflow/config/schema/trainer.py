"""The keys under `trainer` and `placement`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key


@dataclass(frozen=True)
class PlacementConfig:
    pools: dict[str, Any] = key(
        {}, "This divides the devices into named [pools](placement.md#pools). Without any, all roles share one"
    )
    roles: dict[str, Any] = key({}, "This puts each role on a pool, as `placement.roles.ROLE=POOL`")
    timeout_s: float | None = key(
        None,
        "The run waits this many seconds for its devices",
        above=0,
        unset="120, or 10 if the cluster has too few",
        read_by=["generate"],
    )


@dataclass(frozen=True)
class TrainerConfig:
    project_name: str = key("megaflow", "This names the default run folder's parent, and the project in W&B")
    experiment_name: str = key("run", "This names the default run folder")
    default_local_dir: str = key(
        "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
        "The run writes its config, metrics, checkpoints and model into this [folder](training.md#the-run-folder)",
    )
    logger: tuple[str, ...] = key(
        ("console",),
        "[Metrics](tracking.md) go to these outlets, besides `metrics.jsonl`",
        among=("console", "file", "tensorboard", "wandb"),
    )
    rollout_data_dir: str | None = key(
        None, "Every step's [rollouts](tracking.md#saved-rollouts) are saved in this folder, as text and as tokens"
    )
    validation_data_dir: str | None = key(
        None, "A copy of each validation's samples is saved in this folder, as `<step>.jsonl`"
    )
    device: str = key(
        "auto",
        "The run computes on this kind of device. `auto` means `cuda` if the driver sees a GPU",
        among=("auto", "cuda", "cpu"),
        read_by=["generate"],
    )
    nnodes: int = count(1, "The run takes this many nodes", read_by=["generate"])
    n_gpus_per_node: int | None = count(
        None,
        "The run takes this many GPUs on each node. On a CPU it counts processes, however many cores there are",
        unset="all GPUs here, or the fewest ranks that fit",
        read_by=["generate"],
    )
    gpu_memory_gb: float | None = key(
        None,
        "The plan checks and [fills](planning.md#what-the-plan-chooses) cards of this many GiB",
        above=0,
        unset="that of the GPUs here, or 80",
    )
    seed: int = key(
        0,
        "This seeds the data's order, the sampling, and Python's, NumPy's and torch's random numbers",
        least=0,
        below=2**31,
        read_by=["generate"],
    )
    total_epochs: int = count(30, "The run passes over the training data this many times")
    total_training_steps: int | None = count(None, "The run takes this many steps, whatever `total_epochs` says")
    critic_warmup: int = key(
        0, "The actor first trains in this step, and until then only the critic does. Steps count from 1", least=0
    )
    val_before_train: bool = key(True, "The run validates once before its first step")
    val_only: bool = key(
        False, "The run only [validates](training.md#validating-alone) the model or a checkpoint, and trains nothing"
    )
    test_each_epoch: bool = key(False, "The run validates after each epoch's worth of steps, unless `test_freq` is set")
    test_freq: int = key(
        -1, "The run validates every so many steps. At -1 it still validates after its last step", least=-1
    )
    save_freq: int = key(
        -1,
        "The run saves a [checkpoint](checkpoints.md) every so many steps, and after its last. At -1 it saves only "
        "by the clock, and when it is stopped or fails",
        least=-1,
    )
    save_interval_s: float = key(
        1800.0,
        "The run also [saves](checkpoints.md#saving) once this many seconds have passed without a checkpoint, and "
        "keeps that one until there is a later one. 0 turns this off",
        least=0,
    )
    save_each_epoch: bool = key(False, "The run saves after each epoch's worth of steps, unless `save_freq` is set")
    stop_after_step: int | None = count(
        None,
        "The run saves after this step and exits with status 0. The learning rate's schedule is still that of the "
        "whole run",
    )
    resume_mode: str = key(
        "auto",
        "This says where the run [starts](checkpoints.md#resuming): at its folder's last checkpoint, at step 0, or at "
        "`resume_from_path`",
        among=("auto", "disable", "resume_path"),
    )
    resume_from_path: str | None = key(
        None, "Under `resume_mode=resume_path`, the run goes on from this `global_step_N` folder"
    )
    max_actor_ckpt_to_keep: int | None = count(
        None, "This many of the latest checkpoints are kept, each with all of its roles", unset="all"
    )
    best_metric: str | None = key(None, "The checkpoint with the best value of this validation metric is kept too")
    best_mode: str = key(
        "max", "This says whether the highest or the lowest value of `best_metric` is the best", among=("max", "min")
    )
    max_restarts: int = key(
        0, "After a failure, the run may [restart itself](clusters.md#faults) this many times", least=0
    )
    call_timeout_s: float = key(
        3600.0,
        "A call to a role's workers, such as an update, fails the run if it takes more seconds than this",
        above=0,
        read_by=["generate"],
    )
    env_vars: dict[str, Any] = key(
        {},
        "The run's workers get these environment variables, and its driver does not. Those that megaflow sets take "
        "precedence",
    )
    max_logprob_gap: float | None = key(
        None,
        "The limit of the [log-prob gap](training.md#the-log-prob-gap) in each step, and in the check of a sampler "
        "when it starts",
        above=0,
        read_by=["generate", "eval"],
        unset="0.001 in fp32, 0.15 in bf16",
    )
    rollouts_from: str | None = key(
        None,
        "The run starts no sampler, and trains on the [rollouts](tracking.md#training-on-them-again) that another run "
        "saved in this folder",
    )

    @property
    def saves(self) -> bool:
        """Say whether a checkpoint is due at some step, whatever the clock and signals ask for."""
        return self.save_freq > 0 or self.save_each_epoch or self.stop_after_step is not None
