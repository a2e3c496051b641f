"""Kimi-K2, which is DeepSeek-V3 under a `model_type` that transformers does not know."""

from dataclasses import replace

from megaflow.models.families import deepseek_v3

ARCHITECTURE = replace(deepseek_v3.ARCHITECTURE, config_type="deepseek_v3")
