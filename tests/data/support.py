"""What several tests of data share."""

import json
from pathlib import Path

import pytest

from megaflow.models.chat.conversation import Conversation
from tests.support.chat import TEMPLATES

SOURCES = ["openai/gsm8k"] * 5 + ["v1.5"] * 19
THREE_TO_ONE = "data.source_weights={openai/gsm8k:3,v1.5:1}"


def write_mix(path, sources=SOURCES):
    rows = [
        {"prompt": f"{n}+1=", "completion": "7", "data_source": source, "reward_model": {"ground_truth": str(n)}}
        for n, source in enumerate(sources)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return f"data.train_files={path}"


REAL = Path(__file__).parents[3] / "shared/data/templates"
NO_CALLS = {"tools", "call", "parallel calls", "text beside calls"}
# Each template's ends of turn, and what it cannot show. All else has to be rendered.
CASES = {
    "turns": (["<|stop|>"], {"reasoning"}),
    "text_only": (["<|stop|>"], {"reasoning", *NO_CALLS}),
    "late_system": (["<|stop|>"], {"reasoning", *NO_CALLS}),
    "cuts": (["<|stop|>"], NO_CALLS),
    "thinks": (["<|stop|>"], set()),
    "next_tag": (["<|user|>", "<|tool|>"], {"reasoning"}),
    "no_tokens": (["<|base|>"], {"reasoning", *NO_CALLS}),
    "numbered": (["<|stop|>"], {"reasoning", *NO_CALLS}),
    "qwen2_5.jinja": (["<|im_end|>"], {"reasoning"}),
    "qwen3.jinja": (["<|im_end|>"], set()),
    "qwen3_5_think.jinja": (["<|im_end|>"], set()),
    "glm4moe.jinja": (["<|user|>", "<|observation|>"], set()),
    "gptoss.jinja": (["<|return|>", "<|call|>"], {"parallel calls", "text and reasoning beside calls"}),
    "llama3_1.jinja": (["<|eot_id|>"], {"reasoning", "parallel calls", "text beside calls"}),
    "mistral_v2v3.jinja": (["<|base|>"], {"reasoning", "text beside calls", "system and call"}),
    "gemma3.jinja": (["<end_of_turn>"], {"reasoning", *NO_CALLS}),
    "r1_distill.jinja": (["<\uff5cend\u2581of\u2581sentence\uff5c>"], NO_CALLS),
}


def source_of(name):
    if name in TEMPLATES:
        return TEMPLATES[name]
    if not REAL.is_dir():
        pytest.skip("the publishers' templates are not beside this checkout")
    return (REAL / name).read_text()


def conversation(*messages, tools=(), **options):
    return Conversation(list(messages), list(tools), options, set())
