"""SGLang's own classes for the families in the weight map."""

from typing import Any

from sglang.srt.models import mixtral, qwen3_moe
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.models.mistral import MistralForCausalLM
from sglang.srt.models.qwen2 import Qwen2ForCausalLM
from sglang.srt.models.qwen3 import Qwen3ForCausalLM


class _TiesItsHead:
    """SGLang's mixtures of experts ignore `tie_word_embeddings`, and would sample from a head that nothing fills."""

    model: Any

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)  # type: ignore[call-arg]
        if config.tie_word_embeddings:
            self.lm_head = self.model.embed_tokens


# SGLang finds a class by its name.
class MixtralForCausalLM(_TiesItsHead, mixtral.MixtralForCausalLM):
    pass


class Qwen3MoeForCausalLM(_TiesItsHead, qwen3_moe.Qwen3MoeForCausalLM):
    pass


EntryClass = [
    LlamaForCausalLM,
    MistralForCausalLM,
    MixtralForCausalLM,
    Qwen2ForCausalLM,
    Qwen3ForCausalLM,
    Qwen3MoeForCausalLM,
]
