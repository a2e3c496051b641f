"""What has to hold of a run with teachers, and what its user should know of it."""

from collections.abc import Iterator, Mapping
from typing import Any

from megaflow.algorithms.surrogates import SURROGATES
from megaflow.config.keys import teacher_keys
from megaflow.config.schema import Config
from megaflow.config.schema.algorithm import KL_ESTIMATORS
from megaflow.config.schema.distillation import EXACT_FORWARD, EXACT_REVERSE, TOP_K
from megaflow.data.examples import Examples
from megaflow.data.fields import text_in_column
from megaflow.data.prompts import Prompts
from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.template import ChatTemplate
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.models.tokenizer import load_tokenizer, stop_tokens
from megaflow.preflight.flow import Flow
from megaflow.roles.teachers import EndTokens, teacher_indices
from megaflow.user_code import choose

_SECTION = "distillation.distillation_loss"
_MODES = (*KL_ESTIMATORS, TOP_K, EXACT_FORWARD, EXACT_REVERSE)


def differing_ends(config: Config, models: dict[str, Model], tokenizer: Any) -> dict[str, EndTokens]:
    """Return both ends for each teacher whose end is not the student's. `tokenizer` is the student's."""
    ends = {}
    for name in config.distillation.teacher_names:
        teacher = models[name]
        if any(teacher.folder.glob("tokenizer*")):
            key = f"distillation.teacher_models.{name}.model_path"
            its_end = _end_token(teacher, load_tokenizer(teacher, key, config.model.trust_remote_code))
        else:
            its_end = _end_token(teacher, tokenizer)
        own_end = _end_token(models["actor"], tokenizer)
        if own_end is not None and its_end is not None and own_end != its_end:
            ends[name] = EndTokens(own_end, its_end)
    return ends


def end_notes(config: Config, ends: dict[str, EndTokens], tokenizer: Any) -> list[str]:
    """Say which ends are mapped. A loss over whole distributions has no one token to map, and is refused."""
    loss = config.distillation.distillation_loss
    notes = []
    for name, tokens in ends.items():
        own, its = tokenizer.convert_ids_to_tokens(list(tokens))
        difference = f"the student ends a response on {own}, and the teacher {name!r} on {its}"
        if not loss.reads_only_sampled_token:
            raise UserError(
                f"{difference}, so distillation.distillation_loss.loss_mode={loss.loss_mode} would punish the student "
                "for stopping. Take loss_mode=k1 with use_policy_gradient=true, which maps one to the other, or first "
                "fine-tune the student on conversations"
            )
        notes.append(f"{difference}. The teacher is asked about its own, and either ends a response")
    return notes


def _end_token(model: Model, tokenizer: Any) -> int | None:
    """Return the token that closes the template's turn if the model's own files call it an end, and else EOS."""
    declared = stop_tokens(model, tokenizer)
    closing = ChatTemplate(tokenizer, {}).attempt([probes.ASKING, probes.ANSWERING]).partition(probes.ANSWER)[2]
    closing_ends = (token for token in tokenizer.encode(closing, add_special_tokens=False) if token in declared)
    return next(closing_ends, tokenizer.eos_token_id)


def distillation_faults(config: Config, flow: Flow) -> Iterator[str]:
    if not config.distillation.enabled:
        return
    if flow.data not in ("prompts", "conversations"):
        yield f"distillation is for prompts or conversations, and flow={config.flow} has a loss over whole responses"
    yield from _loss_faults(config, flow)
    teachers = {name: teacher_keys(config, name) for name in config.distillation.teacher_names}
    yield from (fault for teacher in teachers.values() for fault in teacher.faults)
    keys = [teacher.values.key for teacher in teachers.values()]
    if len(keys) > 1 and (None in keys or len(set(keys)) < len(keys)):
        yield (
            f"each of the teachers {', '.join(teachers)} needs a distillation.teacher_models.NAME.key of its own: "
            f"the value in the column {config.distillation.teacher_key!r} of the rows that it teaches"
        )


def _loss_faults(config: Config, flow: Flow) -> Iterator[str]:
    loss = config.distillation.distillation_loss
    mode = f"{_SECTION}.loss_mode={loss.loss_mode}"
    if loss.loss_mode not in _MODES:
        yield f"{mode} should be one of {', '.join(_MODES)}"
    elif loss.use_policy_gradient and not loss.reads_only_sampled_token:
        yield f"{mode} does not depend on the sampled token, so it is no advantage; turn use_policy_gradient off"
    elif loss.use_policy_gradient and not flow.uses_policy_loss:
        yield f"{_SECTION}.use_policy_gradient needs a policy loss, which flow={config.flow} does not have"
    elif loss.loss_mode in ("k1", "kl") and not loss.use_policy_gradient:
        yield f"as a loss, {mode} has a gradient that ignores the teacher; set {_SECTION}.use_policy_gradient=true"
    if loss.loss_mode == TOP_K and not loss.topk:
        yield f"{mode} needs {_SECTION}.topk"
    if loss.loss_max_clamp == 0 or (loss.use_task_rewards and not loss.distillation_loss_coef):
        yield f"with a loss_max_clamp or a distillation_loss_coef of 0 under {_SECTION}, the teachers change nothing"
    if loss.use_policy_gradient:
        choose(f"{_SECTION}.policy_loss_mode", loss.policy_loss_mode, SURROGATES)
    if not loss.use_task_rewards and config.algorithm.filter_groups.enable and flow.data == "prompts":
        yield f"algorithm.filter_groups.enable chooses by the reward, so it needs {_SECTION}.use_task_rewards"
    if not loss.use_task_rewards and config.algorithm.use_kl_in_reward:
        yield f"algorithm.use_kl_in_reward needs {_SECTION}.use_task_rewards; without it, set actor.use_kl_loss"


def check_teachers_rows(config: Config, rows: Prompts | Examples) -> None:
    """Refuse the first row that belongs to none of several teachers."""
    if len(config.distillation.teacher_names) < 2:
        return
    column = config.distillation.teacher_key
    first_with: dict[str | None, str] = {}
    if isinstance(rows, Examples):
        first_with = {example.teacher_key: example.origin for example in reversed(rows.rows)}
    else:
        for row in map(rows.row, range(len(rows))):
            first_with.setdefault(text_in_column(row, column, config.data), row.origin)
    teacher_indices(list(first_with), list(first_with.values()), config)
    rows.findings.unread_columns.discard(column.partition(".")[0])


def distillation_notes(config: Config, flow: Flow, specs: Mapping[str, ModelSpec], longest: int) -> Iterator[str]:
    """Yield notes on the temperatures, and on the exact KL's memory. `longest` is the tokens of the longest row."""
    keys = config.distillation
    if not keys.enabled:
        return
    student = config.rollout.temperature if flow.uses_policy_loss else 1.0
    teacher = keys.teacher_temperature or student
    if (student, teacher) != (1, 1):
        yield f"distillation compares the student at a temperature of {student:g} with the teacher at {teacher:g}"
    if keys.distillation_loss.is_exact:
        width = max(specs[name].hidden for name in keys.teacher_names)
        tokens_a_row = config.rollout.n * config.data.max_response_length if flow.data == "prompts" else longest
        tokens = config.data.train_batch_size * tokens_a_row
        gib = tokens * width * (4 if config.model.dtype == "float32" else 2) / 2**30
        if gib >= 1:
            yield (
                f"the exact KL passes up to {gib:.0f} GiB of the teachers' hidden states through the driver in a step, "
                f"which needs about three times that; {TOP_K} passes far less"
            )
