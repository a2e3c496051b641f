"""The models and prompts of the runs. Only the quickstart's model is not made on the spot."""

import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from megaflow.config.load import load_config
from megaflow.models.hub import find_folder
from tests.emulated.support import DENSE, SHAPES
from tests.support.models import save_tiny_model

_QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936}
REAL_SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-1.7B": _QWEN3
    | {"num_hidden_layers": 28, "hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3
    | {"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32},
    "SmolLM2-135M": {"model_type": "llama", "num_key_value_heads": 3, "vocab_size": 49152}
    | {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    | {"tie_word_embeddings": True},
}
# A random model ends a response at any of so many ids. With a limit of 1,024 tokens, the mean length is then about
# 440 for the Qwens, and about the 395 that the real SmolLM2 has on GSM8K.
_STOP_IDS = {"Qwen3-1.7B": 300, "Qwen3-8B": 300, "SmolLM2-135M": 112}
_FIRST_STOP_ID = 40000
_SMALL_SHAPE = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 49152}
_SMALL_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
_PROBLEM = (
    "A shop had {} boxes of pencils on Monday, with {} pencils in each box. On Tuesday it sold {} pencils, and on "
    "Wednesday twice as many as on Tuesday. Then {} more boxes arrived. How many pencils does the shop have now? "
    'Work it out step by step, then write "####" and the final number.'
)


def quickstart_model() -> Path:
    """Return the folder of the quickstart's model. It is downloaded only if the Hub's cache lacks it."""
    name = load_config("quickstart").model.path
    assert name
    weights = huggingface_hub.try_to_load_from_cache(name, "model.safetensors")
    if isinstance(weights, str):
        return Path(weights).parent
    return find_folder(name, "model.path")


def small_model(family: str, folder: Path, **changes: Any) -> Path:
    """Save a random model of two layers, in sizes that SGLang's GPU kernels take."""
    shape: Any = SHAPES[family]
    save_tiny_model(folder, family, **DENSE | shape | changes)
    return folder


def random_model(name: str, is_small: bool, folder: Path, stop_ids: int | None = None) -> Path:
    """Save random weights in a released model's shape, from a process that then leaves the card.

    It ends a response at any of `stop_ids` ids, by default so many that the lengths are about GSM8K's.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_save_random_model, name, is_small, folder, stop_ids or _STOP_IDS[name]).result()
    return folder


def _save_random_model(name: str, is_small: bool, folder: Path, stop_ids: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(quickstart_model())
    shape = REAL_SHAPES[name] | (_SMALL_SHAPE if is_small else {})
    # It has no padding token, whose embedding would be zero and so inflate the gradient's norm.
    config = transformers.AutoConfig.for_model(**shape, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    with torch.device("cpu" if is_small else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(_FIRST_STOP_ID, _FIRST_STOP_ID + stop_ids)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def word_problems(path: Path, count: int = 1024, extra_info: dict[str, int] | None = None) -> Path:
    """Write prompts that are about as long as GSM8K's."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            problem = _PROBLEM.format(*(generator.randrange(2, 100) for _ in range(4)))
            row = {"prompt": [{"role": "user", "content": problem}], "reward_model": {"ground_truth": "0"}}
            if extra_info:
                row["extra_info"] = extra_info
            print(json.dumps(row | {"data_source": "pencils"}), file=file)
    return path
