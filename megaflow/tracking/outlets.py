"""TensorBoard and Weights & Biases. Both follow `metrics.jsonl`, so that a resumed run shows each step once."""

import importlib.util
import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from megaflow.atomic import write_atomically
from megaflow.config.saved import recorded_values
from megaflow.config.schema import Config
from megaflow.config.schema.trainer import TrainerConfig
from megaflow.errors import UserError
from megaflow.tracking.console import notice

type Row = Mapping[str, Any]


class Outlet(Protocol):
    def log(self, step: int, metrics: Row) -> None: ...

    def close(self) -> None: ...


def outlet_faults(trainer: TrainerConfig) -> Iterator[str]:
    if "wandb" in trainer.logger and not importlib.util.find_spec("wandb"):
        yield "trainer.logger has wandb, which is not installed: pip install wandb"


class TensorBoard:
    """Its files are written anew at each start, without the steps that a crash has undone."""

    def __init__(self, folder: Path, config: Config, history: Sequence[Row]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for stale in (folder / "tensorboard").glob("events.out.tfevents.*"):
            stale.unlink()
        self._writer = SummaryWriter(folder / "tensorboard")
        for row in history:
            self.log(row["step"], row)

    def log(self, step: int, metrics: Row) -> None:
        for name, value in metrics.items():
            if name != "step" and value is not None:
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    """It cannot take a step back, so a step that is taken again keeps the values that it had first."""

    def __init__(self, folder: Path, config: Config, history: Sequence[Row]) -> None:
        import wandb

        self._file = folder / "wandb.json"
        continues = self._file.exists() and any(row["step"] for row in history)
        self._state: dict[str, Any] = (
            json.loads(self._file.read_bytes()) if continues else {"id": secrets.token_hex(6), "step": -1}
        )
        try:
            self._run = wandb.init(
                project=config.trainer.project_name,
                name=config.trainer.experiment_name,
                id=self._state["id"],
                resume="allow",
                dir=folder,
                config=recorded_values(config),
                # The command line may hold secrets, which the saved config does not.
                settings=wandb.Settings(silent=True, console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise UserError(f"cannot start W&B: {error}. Run wandb login, or set WANDB_MODE=offline") from None
        if history and self._state["step"] > history[-1]["step"]:
            notice(f"W&B has this run up to step {self._state['step']}, and gets only the steps after that")
        for row in history:
            self.log(row["step"], row)

    def log(self, step: int, metrics: Row) -> None:
        if step > self._state["step"]:
            values = {name: value for name, value in metrics.items() if name != "step" and value is not None}
            self._run.log(values, step=step, commit=True)
            self._state["step"] = step
            write_atomically(self._file, json.dumps(self._state))

    def close(self) -> None:
        self._run.finish()


OUTLETS: dict[str, Callable[[Path, Config, Sequence[Row]], Outlet]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}
