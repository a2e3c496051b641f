"""What several tests of planning share."""

import json
from pathlib import Path

import pytest

from megaflow.config.load import load_config

SHAPES = Path(__file__).with_name("shapes")
QWEN3 = json.loads((SHAPES / "Qwen3-8B/config.json").read_text())
QWEN3_SMALL = QWEN3 | dict(num_hidden_layers=28, hidden_size=2048, intermediate_size=6144, num_attention_heads=16)
QWEN3_SMALL |= dict(tie_word_embeddings=True)
GSM8K_PROMPTS = "data.max_prompt_length=200"  # they have about 100 tokens, and without data a plan takes half of this


def within_a_fifth(measured):
    return pytest.approx(measured, rel=0.2)


def seconds(facts):
    return {phase["phase"]: phase["seconds"] for phase in facts["time"]["phases"]}


KEEPING = "actor.megatron.override_transformer_config.recompute_granularity=none"


def on_its_shape(recipe):
    shape = SHAPES / load_config(recipe).model.path.partition("/")[2]
    return [recipe, f"model.path={shape}", "data={train_files:null,val_files:null}", "trainer.test_freq=-1"]
