"""Each role's model, adapters and tokenizer, and whether they go together."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaflow.config.schema import Config
from megaflow.config.schema.roles import LORA_STARTS, LoraConfig
from megaflow.errors import UserError
from megaflow.models.architecture import Lora
from megaflow.models.hub import Model, find_folder
from megaflow.models.lora import ADAPTER_WEIGHTS, ALL_LINEAR, chosen_modules, fingerprint, read_lora
from megaflow.models.spec import ModelSpec
from megaflow.models.tokenizer import load_tokenizer
from megaflow.preflight.memory.budget import has_flash_linear_attention
from megaflow.roles.specs import Engines, FrozenModel, JudgeEngines, RoleSpec, ScoringModel, TrainedModel
from megaflow.sampling.settings import require_readable

_DEFAULT_ALPHA = 32.0


def with_adapters(model: Model, role: TrainedModel, config: Config, needs_weights: bool) -> Model:
    """Return the model with the role's LoRA adapters, new or read from `adapter_path`, if it has any."""
    keys = role.lora(config)
    if not keys.is_on:
        return model
    lora = _read(keys, role.lora_key, model.spec) if keys.adapter_path else _new(keys, role.lora_key, model.spec)
    lora = replace(
        lora,
        seed=config.trainer.seed,
        base=model.hub_name or str(model.checkpoint or model.folder),
        base_fingerprint=fingerprint(model) if needs_weights else "",
    )
    return replace(model, spec=replace(model.spec, lora=lora))


def _new(keys: LoraConfig, section: str, spec: ModelSpec) -> Lora:
    start = keys.lora_A_init_method
    if start not in LORA_STARTS:
        raise UserError(f"{section}.lora_A_init_method={start} should be {' or '.join(LORA_STARTS)}")
    alpha = _DEFAULT_ALPHA if keys.alpha is None else keys.alpha
    if alpha <= 0:
        raise UserError(f"{section}.alpha={alpha:g} should be above 0, or the adapters would change nothing")
    wanted = [ALL_LINEAR] if keys.target_modules is None else keys.target_modules
    modules = chosen_modules(spec, wanted, keys.exclude_modules or (), section)
    targets = tuple(module._replace(rank=keys.rank, alpha=alpha) for module in modules)
    return Lora(keys.rank, alpha, targets, start=start)


def _read(keys: LoraConfig, section: str, spec: ModelSpec) -> Lora:
    assert keys.adapter_path
    key = f"{section}.adapter_path"
    folder = find_folder(keys.adapter_path, key, with_weights=False, also=[ADAPTER_WEIGHTS])
    try:
        lora = read_lora(folder, spec)
    except UserError as error:
        raise UserError(*(f"{key}={keys.adapter_path}: {fault}" for fault in error.faults)) from None
    for name, given, own in ("rank", keys.rank, lora.rank), ("alpha", keys.alpha, lora.alpha):
        if given and given != own:
            raise UserError(f"{section}.{name}={given:g}, but the adapter in {key} has {own:g}; leave the key out")
    return lora


def lora_notes(config: Config, uses_base_as_reference: bool) -> Iterator[str]:
    keys = config.model.lora
    if keys.adapter_path and uses_base_as_reference:
        yield (
            "the reference is model.path without the adapter in model.lora.adapter_path. To stay close to the model "
            "with it, give the merged model as model.path and train new adapters"
        )
    if keys.adapter_path and (keys.target_modules not in (None, (ALL_LINEAR,)) or keys.exclude_modules):
        yield "the adapter in model.lora.adapter_path decides which modules are trained, whatever target_modules says"


def find_models(config: Config, roles: Mapping[str, RoleSpec], needs_weights: bool) -> dict[str, Model]:
    """Return each role's model, or none at all if a path is not set."""
    megatron_roles = [spec for spec in roles.values() if isinstance(spec, FrozenModel)]
    if not all(spec.path(config) or spec.section == "critic" for spec in megatron_roles):
        return {}
    found: dict[tuple[str, str], Model] = {}
    models = {}
    for name, spec in roles.items():
        if isinstance(spec, JudgeEngines):
            assert config.judge.model_path
            models[name] = Model.find(config.judge.model_path, "language", "judge.model_path", needs_weights)
            require_readable(models[name], f"judge.model_path={config.judge.model_path}")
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


def folders_of(models: Mapping[str, Model]) -> set[Path]:
    """Return the folders from which the roles read their models and starting adapters."""
    adapters = [model.spec.lora.folder for model in models.values() if model.spec.lora]
    return {model.folder for model in models.values()} | set(filter(None, adapters))


def load_tokenizers(config: Config, roles: Mapping[str, RoleSpec], models: Mapping[str, Model]) -> dict[str, Any]:
    """Load the actor's tokenizer, and those of the models that read text. All others must read the actor's ids."""
    trust = config.model.trust_remote_code
    tokenizers = {}
    if "actor" in models:
        tokenizers["actor"] = load_tokenizer(models["actor"], "model.path", trust)
    for name, spec in roles.items():
        if isinstance(spec, JudgeEngines):
            tokenizers[name] = load_tokenizer(models[name], "judge.model_path", trust)
            if not tokenizers[name].chat_template:
                path = config.judge.model_path
                raise UserError(f"judge.model_path={path} has no chat template; give an instruction-tuned model")
        elif isinstance(spec, ScoringModel):
            tokenizers[name] = load_tokenizer(models[name], spec.own_path_key, trust)
        elif isinstance(spec, FrozenModel) and models[name].folder != models["actor"].folder:
            model = models[name]
            key = spec.own_path_key
            if model.spec.vocab < models["actor"].spec.vocab:
                raise UserError(f"{key} has a smaller vocabulary than model.path, whose token ids it has to read")
            has_own = any(model.folder.glob("tokenizer*"))
            if has_own and load_tokenizer(model, key, trust).get_vocab() != tokenizers["actor"].get_vocab():
                raise UserError(f"{key} has another tokenizer than model.path, whose token ids it has to read")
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
