"""Turn the LoRA keys of verl's FSDP trainers into those of its Megatron trainer, which are also ours."""

from collections.abc import Collection, Iterator

from megaflow.config.verl.reading import Read, Settings
from megaflow.errors import UserError

_MODELS = "model", "critic.model"
_OUR_NAMES = {
    "lora_rank": "rank",
    "lora_alpha": "alpha",
    "target_modules": "target_modules",
    "exclude_modules": "exclude_modules",
    "lora_adapter_path": "adapter_path",
}
_FSDP_DEFAULTS = {"alpha": 16, "lora_A_init_method": "kaiming"}
# Options that we lack, each with the values that ask for nothing else than what we do.
_LACKING: dict[str, tuple[object, ...]] = {
    "lora.dropout": (0,),
    "lora.type": ("lora", "canonical_lora"),
    "lora.lora_B_init_method": ("zero",),
    "target_parameters": ([],),
}

LORA_KEYS = tuple(f"{model}.{name}" for model in _MODELS for name in (*_OUR_NAMES, *_LACKING))


def lora_settings(given: Collection[str], read: Read) -> Settings:
    """A whole config of verl's has both spellings. The one with a rank or an adapter counts."""
    for model in _MODELS:
        has_ours = read(f"{model}.lora.rank") or read(f"{model}.lora.adapter_path")
        has_theirs = read(f"{model}.lora_rank") or read(f"{model}.lora_adapter_path")
        if has_ours or has_theirs:
            yield from _of_one_model(model, given, read, bool(has_ours), bool(has_theirs))


def is_in_use(key: str, read: Read) -> bool:
    model = next(model for model in _MODELS if key.startswith(f"{model}."))
    return any(read(f"{model}.lora{joint}{name}") for joint in "._" for name in ("rank", "adapter_path"))


def _of_one_model(model: str, given: Collection[str], read: Read, has_ours: bool, has_theirs: bool) -> Settings:
    _refuse_what_we_lack(model, read)
    theirs = {ours: read(f"{model}.{name}") for name, ours in _OUR_NAMES.items() if f"{model}.{name}" in given}
    if has_ours and has_theirs and any(_differing(model, theirs, given, read)):
        raise UserError(f"{model}.lora_rank and {model}.lora.rank are both on, with other settings; use one spelling")
    if not has_ours and not theirs.get("adapter_path"):
        theirs = {name: value for name, value in _FSDP_DEFAULTS.items() if f"{model}.lora.{name}" not in given} | theirs
    for name, value in theirs.items():
        if not has_ours or f"{model}.lora.{name}" not in given:
            yield f"{model}.lora.{name}", value


def _differing(model: str, theirs: dict[str, object], given: Collection[str], read: Read) -> Iterator[str]:
    for name, value in theirs.items():
        ours = f"{model}.lora.{name}"
        if ours in given and read(ours) != value:
            yield name


def _refuse_what_we_lack(model: str, read: Read) -> None:
    for name, harmless in _LACKING.items():
        value = read(f"{model}.{name}")
        if value is not None and value not in harmless:
            raise UserError(
                f"{model}.{name}={value} cannot be had: megaflow has plain LoRA without dropout, whose B starts at "
                "zero, and target_modules chooses its experts too"
            )
