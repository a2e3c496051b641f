"""A tiny random model, with prompts and a reward, made here so that `doctor --run` needs no download."""

import json
import string
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from megaflow.models.hub import SINGLE_FILE

# A head and a row are as wide as in real models, so that the same kernels are chosen.
_SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 128,
}
_END = "<end>"
_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_REWARD = """\
def compute_score(data_source, solution_str, ground_truth):
    return sum(character.isupper() for character in solution_str)
"""
_PROMPTS = 16


def write_task(folder: Path) -> dict[str, Path]:
    """Return the config keys that name what was written."""
    _write_model(folder / "model")
    rows = [{"prompt": [{"role": "user", "content": f"{n}+{n**3}="}]} for n in range(_PROMPTS)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(_REWARD)
    return {
        "model.path": folder / "model",
        "data.train_files": folder / "prompts.jsonl",
        "reward.custom_reward_function.path": folder / "reward.py",
    }


def _write_model(folder: Path) -> None:
    pieces = [*string.digits, *string.ascii_letters, *string.punctuation, _END]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)

    # With weights this large, logits are far from uniform, and an engine that computes wrongly shows in the gap.
    config = transformers.Qwen3Config(
        **_SHAPE, vocab_size=len(pieces), eos_token_id=pieces.index(_END), initializer_range=0.04
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.Qwen3ForCausalLM(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(model.state_dict(), folder / SINGLE_FILE, {"format": "pt"})
