"""The keys of LoRA."""

from dataclasses import dataclass

from megaflow.config.schema.key import key

LORA_STARTS = "kaiming", "xavier"


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(0, "Above 0, train [adapters](lora.md) of this rank and leave the rest frozen", least=0, most=4096)
    alpha: float | None = key(None, "An adapter's output is multiplied by alpha over its rank", unset="32")
    target_modules: tuple[str, ...] | None = key(
        None, "The [modules](lora.md#which-modules) that get adapters", unset="`all-linear`"
    )
    exclude_modules: tuple[str, ...] | None = key(None, "Modules that get none, in the same spellings")
    adapter_path: str | None = key(None, "A PEFT adapter to start from. Its rank, alpha and modules then hold")
    lora_A_init_method: str = key("xavier", "How A is drawn: `xavier`, or `kaiming` as in PEFT. B starts at zero")

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter_path)
