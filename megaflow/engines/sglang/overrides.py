"""The changes to a model's config.json with which SGLang builds it. Imports no SGLang."""

from typing import Any

from megaflow.models.architecture import Architecture
from megaflow.models.blocks.mlp import SIGMOID_SETTINGS
from megaflow.models.spec import ModelSpec
from megaflow.weights.layout import attention_interval, leading_dense_layers

WINDOWS = "megaflow_windows"  # for each layer, the tokens that a query sees, or None
LATENT_NORM_EPS = "megaflow_latent_norm_eps"


def architecture_name(architecture: Architecture, device_type: str) -> str:
    """Return the name from which SGLang chooses the model's class and its defaults."""
    name = architecture.sglang_class.partition(":")[2]
    # Under its own name, gpt-oss accepts only a fixed list of attention backends, none of which runs on a plain CPU.
    return f"{name}OnCpu" if device_type == "cpu" and name == "GptOssForCausalLM" else name


def config_overrides(spec: ModelSpec, device_type: str, context: int) -> dict[str, Any]:
    """`context` is the longest sequence. A window that none can outgrow is left out."""
    windows = [layer.window for layer in spec.layer_specs]
    overrides: dict[str, Any] = {
        "architectures": [architecture_name(spec.architecture, device_type)],
        "language_model_only": True,
        "tie_word_embeddings": spec.tied,
        WINDOWS: [window if window and window < context else None for window in windows],
    }
    if spec.routing.is_sigmoid:  # transformers does not always write these
        overrides |= SIGMOID_SETTINGS | {"first_k_dense_replace": leading_dense_layers(spec)}
    if spec.latent:
        overrides[LATENT_NORM_EPS] = spec.latent.norm_eps
    if spec.delta:
        hybrid = _hybrid_settings(spec)
        overrides |= {"text_config": hybrid} if spec.architecture.sglang_class.endswith("Generation") else hybrid
    return overrides


def _hybrid_settings(spec: ModelSpec) -> dict[str, Any]:
    """Return what SGLang's hybrid models read in the place of `layer_types` and `rope_parameters`."""
    rope = spec.layer_specs[0].rope
    return {
        "full_attention_interval": attention_interval(spec),
        "rope_theta": rope.theta,
        "partial_rotary_factor": 2 * len(rope.frequencies) / spec.head_size,
    }
