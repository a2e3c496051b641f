"""Mixins for SGLang's classes of models, where those differ from transformers or from the weight map.

A graph for prefill holds the inner `model` alone, called with the tokens. So whatever comes before the head has to be
inside that model, and not in a mixin's `forward`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megaflow.engines.sglang.arguments import LATENT_NORM_EPS, WINDOWS


class AnyFamily(nn.Module):
    """What every family gets: a tied head, sliding windows, and derived tensors that follow a direct sync."""

    model: Any

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        from sglang.srt.layers.radix_attention import RadixAttention

        super().__init__(self.own_config(config), quant_config, prefix)
        self.adapt(config)
        # SGLang's mixtures of experts ignore the setting, and would sample from a head that nothing fills.
        if config.tie_word_embeddings:
            self.lm_head = self.model.embed_tokens
        # Its classes for Mistral and Qwen ignore windows. Its attention backends all read them from the layer.
        self._windows = getattr(config, WINDOWS)
        for module in self.modules():
            if isinstance(module, RadixAttention):
                window = self._windows[module.layer_id]
                module.sliding_window_size = -1 if window is None else window - 1
            # In a graph, the shared experts read their input on a second stream. Nothing orders that before the routed
            # experts' writing their result over it.
            if getattr(module, "alt_stream", None) is not None and hasattr(module, "shared_experts"):
                experts: Any = module.experts
                experts.moe_runner_config.inplace = False

    def own_config(self, config: Any) -> Any:
        """Return the config from which SGLang's class is built."""
        return config

    def adapt(self, config: Any) -> None:
        """Change the model that SGLang's class has built."""

    def get_attention_sliding_window_size(self) -> int | None:
        """SGLang's windows leave out the query's own token."""
        return next((window - 1 for window in self._windows if window is not None), None)

    def post_load_weights(self, *args: Any, **kwargs: Any) -> None:
        """SGLang calls this at the end of a sync."""
        if derive := getattr(super(), "post_load_weights", None):
            derive(*args, **kwargs)
        for module in self.modules():
            # A norm's `1 + weight` is otherwise renewed only by the loader of that parameter.
            if refresh := getattr(module, "refresh_gemma_weight", None):
                refresh()


class Gemma3(AnyFamily):
    """Takes the text model out of a multimodal one, and divides the vocabulary over TP as other families do."""

    logits_processor: Any

    def adapt(self, config: Any) -> None:
        embedding = _divided_embedding(config)
        # transformers rounds the scale to the model's type first.
        scale = torch.tensor(embedding.embedding_dim**0.5, dtype=embedding.weight.dtype, device="cpu").item()
        embedding.register_forward_hook(lambda module, ids, embedded: embedded * scale)
        self.model.embed_tokens = embedding

    def own_config(self, config: Any) -> Any:
        text = config.get_text_config()
        text.tie_word_embeddings = config.tie_word_embeddings
        return text

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, forward_batch: Any) -> Any:
        """SGLang's class would take the embedding for the head, also where they are not tied."""
        hidden = self.model(input_ids, positions, forward_batch)
        return self.logits_processor(input_ids, hidden, self.lm_head, forward_batch)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        super().load_weights(self._text_weights(weights))  # type: ignore[misc]

    def _text_weights(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for stored_name, tensor in weights:
            name = stored_name.removeprefix("language_model.").replace("model.language_model.", "model.")
            if name == "lm_head.weight":  # SGLang's class skips it
                self.lm_head.weight_loader(self.lm_head.weight, tensor)
            elif name.startswith(("model.embed_tokens.", "model.layers.", "model.norm.")):
                yield name, tensor


class GptOss(AnyFamily):
    """Keeps all parameters in the run's type. SGLang takes some from config.json, and holds the sinks in bf16."""

    def adapt(self, config: Any) -> None:
        if torch.get_default_dtype() == torch.float32:
            for layer in self.model.layers:
                layer.self_attn.sinks.data = layer.self_attn.sinks.data.float()

    def own_config(self, config: Any) -> Any:
        config.dtype = torch.get_default_dtype()
        return config

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if self.quant_config is None:  # its loader of plain files does not know of expert parallelism
            experts = self.model.layers[0].mlp.experts
            first = experts.moe_ep_rank * experts.num_local_experts
            own = slice(first, first + experts.num_local_experts)
            weights = ((name, tensor[own] if ".experts." in name else tensor) for name, tensor in weights)
        super().load_weights(weights)  # type: ignore[misc]


class LatentNorms(AnyFamily):
    """Gives the latents' norms the epsilon that they have in transformers. SGLang takes that of the other norms."""

    def adapt(self, config: Any) -> None:
        for name, module in self.named_modules():
            if name.endswith(("q_a_layernorm", "kv_a_layernorm")):
                module.variance_epsilon = getattr(config, LATENT_NORM_EPS)


class Qwen35(AnyFamily):
    """Divides the embedding under DP attention as other families do. SGLang would hold it whole on every rank."""

    def adapt(self, config: Any) -> None:
        self.is_mrope_enabled = False  # for text, it is plain RoPE
        if not self.model.embed_tokens.enable_tp:
            self.model.embed_tokens = _divided_embedding(config)


class Qwen35Text(Qwen35):
    """Also reads the names with which transformers saves the text model of a multimodal one."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        renamed = ((name.replace("model.language_model.", "model."), tensor) for name, tensor in weights)
        super().load_weights(renamed)  # type: ignore[misc]


def _divided_embedding(config: Any) -> Any:
    from sglang.srt.layers.dp_attention import is_dp_attention_enabled
    from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

    text = config.get_text_config()
    return VocabParallelEmbedding(text.vocab_size, text.hidden_size, use_attn_tp_group=is_dp_attention_enabled())


# By the module of SGLang's class.
ADAPTERS: dict[str, type[AnyFamily]] = {
    "deepseek_v2": LatentNorms,
    "gemma3_causal": Gemma3,
    "glm4_moe_lite": LatentNorms,
    "gpt_oss": GptOss,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35Text,
}
