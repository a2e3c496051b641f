"""What the engines must equal: plain transformers and AdamW, one unpacked sequence at a time. Nothing of megaflow."""

import json
from pathlib import Path

import torch
import transformers


def load(folder):
    settings = json.loads(Path(folder, "config.json").read_text())
    options = dict(dtype=torch.float32, experts_implementation="eager")
    if settings.pop("model_type") == "kimi_k2":
        options["config"] = transformers.DeepseekV3Config(**settings)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def score(model, prompt, response, temperature=1.0):
    """The log-prob and the entropy at each response token."""
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(response)), distribution.entropy()


class Critic(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.model = load(folder).model
        self.score = torch.nn.Linear(self.model.config.hidden_size, 1, bias=False)
        torch.nn.init.zeros_(self.score.weight)

    def forward(self, prompt, response):
        hidden = self.model(torch.tensor([prompt + response])).last_hidden_state
        return self.score(hidden)[0, len(prompt) - 1 : -1, 0]


def adamw(model, lr, weight_decay, **options):
    """Like Megatron, it spares norms and biases the decay."""
    is_spared = {p: p.ndim == 1 or name.endswith("bias") for name, p in model.named_parameters()}
    groups = [
        dict(params=[p for p in is_spared if not is_spared[p]], weight_decay=weight_decay),
        dict(params=[p for p in is_spared if is_spared[p]], weight_decay=0.0),
    ]
    return torch.optim.AdamW(groups, lr=lr, **options)


def as_saved(model, of=None):
    """Copies of the language model's tensors, with experts singly, and in the sections that ranks divide separately."""
    config = model.model.config.get_text_config()
    tensors = {name: of(p) if of else p for name, p in model.named_parameters() if not _is_of_vision(name)}
    if of is None:
        tensors |= {name: buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias")}
    return {
        part_name: part.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
        for part_name, part in _parts(name.replace("language_model.", ""), tensor, config)
    }


def _is_of_vision(name):
    return "vision_tower" in name or "multi_modal_projector" in name


def _parts(name, tensor, config):
    is_mixtral = config.model_type == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    name = name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name
    block, _, last = name.rpartition(".")
    if config.model_type == "gpt_oss" and block.endswith("experts"):
        yield from ((f"{block}.{expert}.{last}", part.t()) for expert, part in enumerate(tensor))
    elif last == "gate_up_proj":
        for expert, fused in enumerate(tensor):
            yield from zip(
                (f"{block}.{expert}.{gate}.weight", f"{block}.{expert}.{up}.weight"), fused.chunk(2), strict=True
            )
    elif last == "down_proj":
        yield from ((f"{block}.{expert}.{down}.weight", matrix) for expert, matrix in enumerate(tensor))
    elif hasattr(config, "linear_num_key_heads") and (found := _hybrid_sections(config).get(block.rpartition(".")[2])):
        groups, sizes = found
        by_group = tensor.flatten(1).unflatten(0, (groups, -1)).split([size // groups for size in sizes.values()], 1)
        yield from ((f"{name}#{section}", part.flatten(0, 1)) for section, part in zip(sizes, by_group, strict=True))
    else:
        yield name, tensor


def _hybrid_sections(config):
    """For each projection that transformers' layers split, the number of its groups and the rows of its sections."""
    key_heads = config.linear_num_key_heads
    value_heads = config.linear_num_value_heads
    keys = key_heads * config.linear_key_head_dim
    values = value_heads * config.linear_value_head_dim
    queries = config.num_attention_heads * config.head_dim
    qkv = dict(query=keys, key=keys, value=values)
    return dict(
        q_proj=(config.num_attention_heads, dict(query=queries, gate=queries)),
        conv1d=(1, qkv),
        in_proj_qkv=(1, qkv),
        in_proj_z=(1, dict(gate=values)),
        in_proj_b=(1, dict(beta=value_heads)),
        in_proj_a=(1, dict(decay=value_heads)),
        in_proj_qkvz=(key_heads, qkv | dict(gate=values)),
        in_proj_ba=(key_heads, dict(beta=value_heads, decay=value_heads)),
    )
