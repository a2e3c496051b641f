"""A run's teachers: which one gets each row, and what the student's loss needs from it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from megaflow.algorithms.readout import TEACHER_INDEX, USUAL_READOUT, Readout
from megaflow.batch import Batch
from megaflow.config.keys import teacher_keys
from megaflow.config.schema import Config
from megaflow.config.schema.distillation import EXACT_REVERSE, TOP_K
from megaflow.data.fields import text_in_column
from megaflow.data.files import Row
from megaflow.errors import UserError
from megaflow.futures import when_done
from megaflow.roles.megatron import MegatronRole


class EndTokens(NamedTuple):
    student: int
    teacher: int


def teacher_of_each(batch: Batch, config: Config) -> list[int]:
    """Return the index of each row's teacher. A single teacher gets every row."""
    names = config.distillation.teacher_names
    if len(names) == 1:
        return [0] * len(batch)
    column = config.distillation.teacher_key
    origins = batch.listed("origin", "a row")
    if "teacher_key" in batch:
        return teacher_indices(batch["teacher_key"], origins, config)
    if "columns" not in batch:
        raise UserError("to choose among the teachers, a flow has to keep its rows' `columns` or `teacher_key`")
    rows = map(Row, origins, batch["columns"])
    return teacher_indices([text_in_column(row, column, config.data) for row in rows], origins, config)


def teacher_indices(values: Sequence[str | None], origins: Sequence[str], config: Config) -> list[int]:
    keys = [teacher_keys(config, name).values.key for name in config.distillation.teacher_names]
    for value, origin in zip(values, origins, strict=True):
        if value not in keys:
            raise UserError(
                f"{origin} has {value!r:.60} in the column {config.distillation.teacher_key!r} "
                f"(distillation.teacher_key), and the teachers' keys are only {', '.join(map(repr, keys))}"
            )
    return [keys.index(value) for value in values]


class Teachers:
    def __init__(self, roles: list[MegatronRole], student: MegatronRole, ends: Mapping[str, EndTokens]) -> None:
        """`ends` has the teachers that end a response on another token than the student."""
        self._ends = ends
        self._roles = roles
        self._config = student.config
        self._keys = student.config.distillation
        self._student_vocab = student.model.spec.vocab

    def columns(self, batch: Batch, student_temperature: float) -> Future[Batch]:
        """Return the teachers' outputs for each response token, with `teacher_` before their names."""
        indices = teacher_of_each(batch, self._config)
        parts = [[row for row, its in enumerate(indices) if its == index] for index in range(len(self._roles))]
        temperature = self._keys.teacher_temperature or student_temperature
        outputs = [
            role.read_out(self._with_end_of(role, batch.tensors().select(rows)), self._teachers_readout(), temperature)
            for role, rows in zip(self._roles, parts, strict=True)
            if rows
        ]
        mask = batch["response_mask"]
        by_token = mask.like(mask.spread(torch.tensor(indices, dtype=torch.int16)))
        return when_done(partial(self._merged, list(filter(None, parts)), Batch(**{TEACHER_INDEX: by_token})), *outputs)

    def students_readout(self, student_temperature: float) -> Readout:
        loss = self._keys.distillation_loss
        if not loss.is_exact:
            return Readout("at_teachers_top") if loss.loss_mode == TOP_K else USUAL_READOUT
        temperature = self._keys.teacher_temperature or student_temperature
        return Readout(
            "reverse_kl" if loss.loss_mode == EXACT_REVERSE else "forward_kl", teacher_temperature=temperature
        )

    def _with_end_of(self, teacher: MegatronRole, rows: Batch) -> Batch:
        """Put the teacher's end where the student has stopped, so that the teacher says how likely stopping was."""
        if teacher.name not in self._ends:
            return rows
        ends = self._ends[teacher.name]
        responses = rows["responses"]
        has_stopped = (responses.values == ends.student) & rows["response_mask"].values.bool()
        return rows.join(responses=responses.like(responses.values.masked_fill(has_stopped, ends.teacher)))

    def _teachers_readout(self) -> Readout:
        loss = self._keys.distillation_loss
        if loss.loss_mode == TOP_K:
            return Readout("top_k", loss.topk or 0, self._student_vocab)
        return Readout("hidden_states") if loss.is_exact else USUAL_READOUT

    def _merged(self, parts: list[list[int]], index: Batch, *outputs: Batch) -> Batch:
        named = [self._named(each) for each in outputs]
        return index.join(Batch.merge(named, parts) if len(named) > 1 else named[0])

    def _named(self, outputs: Batch) -> Batch:
        if self._keys.distillation_loss.is_exact:  # one column holds the states of teachers of any width
            states = outputs["hidden_states"]
            lacking = max(role.model.spec.hidden for role in self._roles) - states.values.shape[1]
            outputs = Batch(hidden_states=states.like(pad(states.values, (0, lacking)))) if lacking else outputs
        return Batch(**{f"teacher_{name}": column for name, column in outputs.without("entropy").columns.items()})
