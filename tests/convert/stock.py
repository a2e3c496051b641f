"""Models built, run and saved by Megatron-Core alone, with nothing from the weight map."""

import json

import torch
import torch.distributed as dist

import megaflow.engines.megatron  # noqa: F401  lets Megatron run on a CPU
from megaflow.engines.megatron.cpu import building

TOKENS = torch.tensor([[5, 100, 17, 64, 3, 99, 42, 8]])


def save_stock_models(folder, variants):
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(2, expert_model_parallel_size=2, expert_tensor_parallel_size=1)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    outputs = {}
    for name, (source, metadata) in variants.items():
        config = json.loads((source / "config.json").read_text())
        model = _build(config, is_critic=name == "critic")
        mask = torch.ones(1, 1, TOKENS.numel(), TOKENS.numel(), dtype=torch.bool).triu(1)
        with torch.no_grad():
            outputs[name] = model(TOKENS, None, mask)[..., : config["vocab_size"]].clone()
        (folder / name).mkdir(exist_ok=True)
        state = {"model": model.sharded_state_dict(metadata=metadata | {"dp_cp_group": group}), "iteration": 7}
        dist_checkpointing.save(state, str(folder / name))
    return outputs


class _ValueLayer(torch.nn.Linear):
    """As in verl: a plain layer with one output, in the place of the vocabulary's."""

    gather_output = True

    def forward(self, hidden, **_):
        return super().forward(hidden), None


def _build(config, is_critic):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    family, experts = config["model_type"], config.get("num_local_experts") or config.get("num_experts")
    moe = dict(
        num_moe_experts=experts,
        moe_ffn_hidden_size=config.get("moe_intermediate_size"),
        moe_token_dispatcher_type="alltoall",
        expert_model_parallel_size=2,
        expert_tensor_parallel_size=1,
    )
    transformer = TransformerConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        ffn_hidden_size=config["intermediate_size"],
        num_attention_heads=config["num_attention_heads"],
        num_query_groups=config["num_key_value_heads"],
        kv_channels=config.get("head_dim"),
        normalization="RMSNorm",
        layernorm_epsilon=config["rms_norm_eps"],
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        add_qkv_bias=family == "qwen2",
        qk_layernorm=family.startswith("qwen3"),
        use_cpu_initialization=True,
        tensor_model_parallel_size=2,
        **(moe if experts else {}),
    )
    with building(torch.device("cpu")):
        model = GPTModel(
            transformer,
            get_gpt_layer_local_spec(experts, qk_layernorm=transformer.qk_layernorm, normalization="RMSNorm"),
            vocab_size=256,
            max_sequence_length=128,
            parallel_output=False,
            share_embeddings_and_output_weights=config["tie_word_embeddings"] and not is_critic,
            position_embedding_type="rope",
            rotary_base=config["rope_parameters"]["rope_theta"],
        )
    rope = model.rotary_pos_emb
    rope._get_cached_emb = lambda length, offset, *_: rope._get_emb_and_scale(length, offset)  # the cache needs CUDA
    if is_critic:
        model.output_layer = _ValueLayer(config["hidden_size"], 1, bias=False)
    for number, (name, parameter) in enumerate(model.named_parameters()):
        is_own = getattr(parameter, "tensor_model_parallel", False) or "local_experts" in name
        torch.manual_seed(2 * number + is_own * dist.get_rank())
        parameter.data.normal_(1.0 if "norm" in name else 0.0, 0.15)
    return model.eval()
