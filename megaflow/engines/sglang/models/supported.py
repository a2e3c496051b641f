"""SGLang's own class for each family, under the name that the family's config.json gives."""

import importlib
from typing import Any

from megaflow.models.architecture import Architecture
from megaflow.models.families import FAMILIES


class _TiesItsHead:
    """SGLang's mixtures of experts ignore `tie_word_embeddings`, and would sample from a head that nothing fills."""

    model: Any

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)  # type: ignore[call-arg]
        if config.tie_word_embeddings:
            self.lm_head = self.model.embed_tokens


def _model_class(architecture: Architecture) -> type:
    module, _, name = architecture.sglang_class.partition(":")
    base = getattr(importlib.import_module(f"sglang.srt.models.{module}"), name)
    return type(f"{architecture.name}ForCausalLM", (_TiesItsHead, base), {})


EntryClass = [_model_class(architecture) for architecture in FAMILIES.values()]
