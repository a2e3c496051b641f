"""Each role's model and tokenizer, and whether they go together."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.models.tokenizer import load_tokenizer
from megaflow.preflight.judge import find_judge, load_judges_tokenizer
from megaflow.preflight.lora import with_adapters
from megaflow.preflight.memory import has_flash_linear_attention
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, RoleSpec, ScoringModel, TrainedModel


def find_models(config: Config, roles: Mapping[str, RoleSpec], needs_weights: bool) -> dict[str, Model]:
    """Return each role's model, or none at all if a path is not set."""
    if not all(
        spec.path(config) or spec.section == "critic" for spec in roles.values() if isinstance(spec, FrozenModel)
    ):
        return {}
    found: dict[tuple[str, str], Model] = {}
    models = {}
    for name, spec in roles.items():
        if isinstance(spec, JudgeEngines):
            models[name] = find_judge(config, needs_weights)
        elif isinstance(spec, FrozenModel):
            path = spec.path(config) or config.model.path
            assert path
            if (path, spec.head) not in found:
                changes = config.model.override_config if path == config.model.path else None
                found[path, spec.head] = Model.find(path, spec.head, spec.own_path_key, needs_weights, changes)
            models[name] = found[path, spec.head]
            if isinstance(spec, TrainedModel):
                models[name] = with_adapters(models[name], spec, config, needs_weights)
            is_fixed_value_head = spec.head == "value" and not isinstance(spec, TrainedModel)
            if is_fixed_value_head and models[name].has_weights and not models[name].has_value_head():
                raise UserError(
                    f"{spec.own_path_key}={path} has no score.weight: it should be a sequence classifier with "
                    "one label, such as flow=reward_model makes"
                )
    return models | {name: models["actor"] for name, spec in roles.items() if isinstance(spec, Engines)}


def load_tokenizers(config: Config, roles: Mapping[str, RoleSpec], models: Mapping[str, Model]) -> dict[str, Any]:
    """Load the actor's tokenizer, and those of the models that read text. All others must read the actor's ids."""
    trust = config.model.trust_remote_code
    actor = models["actor"]
    tokenizers = {"actor": load_tokenizer(actor, "model.path", trust)}
    for name, spec in roles.items():
        if isinstance(spec, JudgeEngines):
            tokenizers[name] = load_judges_tokenizer(config, models[name])
        elif isinstance(spec, ScoringModel):
            tokenizers[name] = load_tokenizer(models[name], spec.own_path_key, trust)
        elif isinstance(spec, FrozenModel) and (model := models[name]).folder != actor.folder:
            if model.spec.vocab < actor.spec.vocab:
                raise UserError(
                    f"{spec.own_path_key} has a smaller vocabulary than model.path, whose token ids it has to read"
                )
            has_own = any(model.folder.glob("tokenizer*"))
            if (
                has_own
                and load_tokenizer(model, spec.own_path_key, trust).get_vocab() != tokenizers["actor"].get_vocab()
            ):
                raise UserError(
                    f"{spec.own_path_key} has another tokenizer than model.path, whose token ids it has to read"
                )
    return tokenizers


def with_pad_token(model: Model, tokenizer: Any) -> Model:
    """Give a model its tokenizer's padding token.

    Without one in its config, transformers would refuse to run the exported classifier on a batch.
    """
    return replace(model, pad_token=tokenizer.pad_token_id) if model.pad_token is None else model


def slow_kernel_notes(config: Config, specs: Mapping[str, ModelSpec]) -> Iterator[str]:
    has_delta_net = any(spec.delta for spec in specs.values())
    if has_delta_net and config.trainer.device == "cuda" and not has_flash_linear_attention():
        yield (
            "flash-linear-attention is missing, so the delta nets train in plain PyTorch, 64 tokens at a time. "
            "That is right but much slower: install megaflow with its extra `fla`"
        )
