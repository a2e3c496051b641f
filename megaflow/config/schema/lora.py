"""The keys of LoRA."""

from dataclasses import dataclass

from megaflow.config.schema.key import key

LORA_STARTS = "kaiming", "xavier"


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(0, "Rank of the [LoRA adapters](lora.md). 0 trains the whole model", least=0, most=4096)
    alpha: float | None = key(None, "LoRA's alpha. An adapter's output is scaled by alpha / rank", unset="32")
    target_modules: tuple[str, ...] | None = key(
        None, "[Modules](lora.md#which-modules) that get adapters", unset="`all-linear`"
    )
    exclude_modules: tuple[str, ...] | None = key(None, "Modules that get none, named as in `target_modules`")
    adapter_path: str | None = key(None, "PEFT adapter to start from, with its rank, alpha and modules")
    lora_A_init_method: str = key("xavier", "Initialisation of A: `xavier`, or `kaiming` as in PEFT. B starts at zero")

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter_path)
