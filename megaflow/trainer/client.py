"""The trainer: one model on all the ranks of a pool, called as one object."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from megaflow.algorithms.readout import USUAL_READOUT, Readout
from megaflow.algorithms.token_losses import TOKEN_LOSSES
from megaflow.batch import Batch
from megaflow.call_arguments import as_number
from megaflow.cluster.group import Replicas
from megaflow.cluster.pools import Residence
from megaflow.cluster.role import Deployment, Metrics, Role
from megaflow.errors import RunError, UserError
from megaflow.models.flops import pair_cost
from megaflow.packing.balance import PackLimits
from megaflow.tracking.profiler import ProfileOrder
from megaflow.trainer.calls import FailedCalls
from megaflow.trainer.rows import RowLimits, batch_of
from megaflow.trainer.worker import TrainerSettings, TrainerWorker
from megaflow.weights.layout import TrainLayout


class Trainer(Role):
    """Computes log-probs and gradients, and steps the optimizer. Calls return futures, and run in the order made."""

    def __init__(self, name: str, deployment: Deployment, settings: TrainerSettings) -> None:
        super().__init__(name, TrainerWorker, deployment)
        self.model = settings.model
        self.limits = settings.limits
        self.layout = layout = TrainLayout.of(settings.megatron, self.pool.size)
        self.version = 0  # the calls so far that update the weights, whether or not they have run yet
        # The optimizer's steps that the driver knows to be whole, with those of the checkpoint that it resumed.
        self.optimizer_updates = 0
        self._settings = settings
        self._has_gradients = False  # once the queued calls have run
        self.failed_calls = FailedCalls()
        self._exports: dict[Path, Future[Path]] = {}  # by their folders
        self._broken_by: RunError | None = None  # a program's call that has left the gradients or the ranks unfit
        replica_of_rank = [layout.replica_of(rank) for rank in range(layout.world)]
        self.group.replicas = Replicas(
            replica_of_rank, layout.output_ranks(), self.limits.share_prompts, pair_cost(self.model.spec)
        )
        self.started = self.submit("start", Residence.ALL, self._start)

    def forward(self, rows: Iterable[Mapping[str, Any]]) -> Future[list[list[float]]]:
        """Return each row's log-probs, one for each of its `tokens`. The first token has none, and gets 0."""
        batch = batch_of(rows, self._row_limits())

        def forward() -> list[list[float]]:
            return [[0.0, *row] for row in self.infer(batch, self.limits)["log_probs"].tolist()]

        return self._submit_call("forward", Residence.WEIGHTS, forward)

    def forward_backward(self, rows: Iterable[Mapping[str, Any]], loss: str = "cross_entropy") -> Future[Metrics]:
        """Add the gradient of a loss, summed over the rows' tokens, to the gradients since the last `optim_step`.

        For `cross_entropy`, a row has `tokens` and as many `weights`. For `importance_sampling` and `ppo`, it has
        `tokens`, `advantages`, the sampler's `log_probs` and its `temperature`. The result is `{"loss": ...}`.
        """
        if not isinstance(loss, str) or loss not in TOKEN_LOSSES:
            raise UserError(f"loss={loss!r} should be one of {', '.join(TOKEN_LOSSES)}")
        batch = batch_of(rows, self._row_limits(), TOKEN_LOSSES[loss])
        is_trained = batch["response_mask"].sum() > 0
        batch = batch.where(is_trained) if is_trained.any() else batch.select([0])

        def forward_backward() -> Metrics:
            shares = self.group.call(TrainerWorker.add_gradients, batch, TOKEN_LOSSES[loss], self.limits).result()
            return dict(added_shares(shares))

        future = self._submit_call("forward_backward", Residence.ALL, forward_backward)
        self._has_gradients = True
        return future

    def optim_step(self, lr: float | None = None) -> Future[Metrics]:
        """Take one AdamW step on the gradients so far, and clear them. `lr` defaults to `actor.optim.lr`.

        The result is `{"grad_norm": ...}`, before clipping. If that is not finite, nothing is updated and it raises.
        """
        assert self._settings.optim, "a frozen model has no optimizer"
        rate = self._settings.optim.lr if lr is None else as_number(lr, "lr", least=0)
        if not self._has_gradients:
            raise UserError("optim_step has no gradients to apply: call forward_backward first")

        def optim_step() -> Metrics:
            norm = self.group.call(TrainerWorker.step, rate).result()[0]
            if not math.isfinite(norm):
                raise FloatingPointError("the gradient is not finite, so it is dropped and the weights are unchanged")
            self.optimizer_updates += 1
            return {"grad_norm": norm}

        future = self._submit_call("optim_step", Residence.ALL, optim_step)
        self._has_gradients = False
        self._count_update()
        return future

    def export(self, folder: str | os.PathLike[str], adapter: str | os.PathLike[str] | None = None) -> Future[Path]:
        """Write the model in Hugging Face format to a new or empty folder, with any LoRA adapters merged.

        `adapter` is a further folder, which gets those adapters in PEFT's format.
        """
        target = _free_folder(folder)
        adapter_target = _free_folder(adapter) if adapter else None
        if adapter and not self.model.spec.lora:
            raise UserError("the model has no adapters to export: set model.lora.rank to train some")
        if adapter_target and (adapter_target.is_relative_to(target) or target.is_relative_to(adapter_target)):
            raise UserError(f"the model and its adapters need separate folders, not {target} and {adapter_target}")
        folders = [path for path in (target, adapter_target) if path]
        for path in folders:
            if path in self._exports and not self._exports[path].done():
                raise UserError(f"an earlier call is still exporting to {path}; export to another folder")
        self.require_open()

        def export() -> Path:
            if self.layout.world > 1:
                return self._unless_broken(partial(self._write_model, target, adapter_target))
            if self.failed_calls.unseen:  # a program that knows of the failure may want what was trained before it
                self.require_unbroken()
            return self._write_model(target, adapter_target)

        future = self.failed_calls.watch(self.submit("export", Residence.WEIGHTS, export))
        self._exports |= dict.fromkeys(folders, future)
        return future

    def require_unbroken(self) -> None:
        if self._broken_by:
            raise RunError(f"this call has not run, since an earlier call to the trainer has failed: {self._broken_by}")

    def write_model(self, target: Path, adapter: Path | None) -> Future[Path]:
        """Export to absolute paths. Any adapters take the place of whatever is at `adapter`."""
        return self.submit("export", Residence.WEIGHTS, partial(self._write_model, target, adapter))

    def infer(
        self,
        batch: Batch,
        limits: PackLimits,
        temperature: float = 1.0,
        records_routes: bool = False,
        readout: Readout = USUAL_READOUT,
    ) -> Batch:
        """Return the head's outputs for each response token. Call it only from work that `submit` has queued."""
        return self.group.call(TrainerWorker.infer, batch, limits, temperature, records_routes, readout).result()

    def submit[Result](self, phase: str, need: Residence, work: Callable[[], Result]) -> Future[Result]:
        def watched() -> Result:
            try:
                return work()
            except RunError:
                self.has_failed_call = True
                raise

        return super().submit(phase, need, watched)

    def reside(self, residence: Residence) -> None:
        if self.layout.world > 1:  # the other ranks may wait for ever on the one that failed
            self.require_unbroken()
        self.group.call(TrainerWorker.reside, residence >= Residence.WEIGHTS, residence is Residence.ALL).result()

    def begin_profile(self, order: ProfileOrder) -> Future[Any]:
        return self.pool.queue.submit(lambda: self.group.call(TrainerWorker.begin_profile, order).result())

    def end_profile(self) -> Future[Any]:
        return self.pool.queue.submit(lambda: self.group.call(TrainerWorker.end_profile).result())

    def updates_on_ranks(self) -> Future[list[int]]:
        """Ask each rank how many steps its optimizer has begun, once the calls that are queued by now have run."""
        return self.pool.queue.submit(lambda: self.group.call(TrainerWorker.optimizer_updates).result())

    def begin_save(self, folder: Path) -> Future[Any]:
        """Start saving. The future is done once the state is copied to the host, and the ranks then write it."""

        def copy_state() -> None:
            self._require_finite_weights()
            self.group.call(TrainerWorker.begin_save, folder).result()

        return self.submit("save_checkpoint", Residence.ALL, copy_state)

    def check_save(self) -> None:
        self.group.call(TrainerWorker.check_save).result()

    def finish_save(self, is_needless: Callable[[], bool]) -> None:
        self.group.call(TrainerWorker.finish_save).wait(is_needless)

    def resume_optimizer(self) -> Future[Any]:
        def resume() -> None:
            self.group.call(TrainerWorker.resume_optimizer).result()
            self.optimizer_updates = self.group.call(TrainerWorker.optimizer_updates).result()[0]

        return self.submit("start", Residence.ALL, resume)

    def _start(self) -> None:
        self.group.wait_until_up()
        url = self.group.call(TrainerWorker.open_rendezvous, [0]).result()[0]
        self.group.call(TrainerWorker.start, url, self.layout.world, self.deployment.dtype, self._settings).result()

    def _submit_call[Result](self, phase: str, need: Residence, work: Callable[[], Result]) -> Future[Result]:
        """Queue a program's call. It may queue several without waiting, so none runs after one has failed."""
        self.require_open()
        return self.failed_calls.watch(self.submit(phase, need, partial(self._unless_broken, work)))

    def _unless_broken[Result](self, work: Callable[[], Result]) -> Result:
        self.require_unbroken()
        try:
            return work()
        except RunError as error:
            self._broken_by = error
            raise

    def _write_model(self, target: Path, adapter: Path | None) -> Path:
        self._require_finite_weights()
        if adapter and self.model.spec.lora:  # first, since the model's folder marks a run as finished
            self.group.call(TrainerWorker.export_adapter, adapter).result()
        self.group.call(TrainerWorker.export, target).result()
        return target

    def _count_update(self) -> None:
        self.version += 1

    def _row_limits(self) -> RowLimits:
        spec = self.model.spec
        of_micro_batch = self.limits.max_tokens * self.layout.cp
        if spec.max_length <= of_micro_batch:
            return RowLimits(spec.vocab, spec.max_length, f"the model's context of {spec.max_length}")
        why = f"the {of_micro_batch} of a micro-batch; raise {self._settings.limits_key}"
        return RowLimits(spec.vocab, of_micro_batch, why)

    def _require_finite_weights(self) -> None:
        if not all(self.group.call(TrainerWorker.has_finite_weights).result()):
            raise RunError(f"some of the {self.name}'s weights are not finite, so they are neither saved nor exported")


def added_shares(shares: Iterable[Mapping[str, float]]) -> Mapping[str, float]:
    """Return each metric's total over the DP replicas."""
    totals: Counter[str] = Counter()
    for share in shares:
        totals.update(share)
    return totals


def _free_folder(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder).expanduser().resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is in use; export to a new or an empty folder")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write to {path}: {error.strerror}") from None
    return path
