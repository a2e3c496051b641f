"""A student and a teacher may end their responses on different tokens, as a base model and its chat model do."""

from typing import Any

from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.models.chat import probes
from megaflow.models.chat.template import ChatTemplate
from megaflow.models.hub import Model
from megaflow.models.tokenizer import load_tokenizer, stop_tokens
from megaflow.roles.teachers import EndTokens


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
