"""The keys of LoRA."""

from dataclasses import dataclass

from megaflow.config.schema.key import key

LORA_STARTS = "kaiming", "xavier"


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(
        0, "Above 0, the model is frozen, and [adapters](lora.md) of this rank are trained", least=0, most=4096
    )
    alpha: float | None = key(None, "An adapter's output is multiplied by this over its rank", unset="32")
    target_modules: tuple[str, ...] | None = key(
        None, "These [modules](lora.md#which-modules) get adapters", unset="`all-linear`"
    )
    exclude_modules: tuple[str, ...] | None = key(
        None, "These modules get no adapters. They are named as in `target_modules`"
    )
    adapter_path: str | None = key(
        None, "Training starts from this PEFT adapter, and takes its rank, alpha and modules"
    )
    lora_A_init_method: str = key(
        "xavier", "An adapter's matrix A is drawn by `xavier`, or by `kaiming` as in PEFT. Its matrix B starts at zero"
    )

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter_path)
