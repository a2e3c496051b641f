"""Give a trained role's model the adapters that its keys ask for."""

from collections.abc import Iterator
from dataclasses import replace

from megaflow.config.schema import Config
from megaflow.config.schema.lora import LORA_STARTS, LoraConfig
from megaflow.errors import UserError
from megaflow.models.hub import Model, find_folder
from megaflow.models.lora.base import fingerprint
from megaflow.models.lora.modules import ALL_LINEAR, chosen_modules
from megaflow.models.lora.peft_files import ADAPTER_WEIGHTS, read_lora
from megaflow.models.parts import Lora
from megaflow.models.spec import ModelSpec
from megaflow.roles.specs import TrainedModel

_DEFAULT_ALPHA = 32.0


def with_adapters(model: Model, role: TrainedModel, config: Config, needs_weights: bool) -> Model:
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
    return Lora(
        keys.rank, alpha, tuple(module._replace(rank=keys.rank, alpha=alpha) for module in modules), start=start
    )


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
