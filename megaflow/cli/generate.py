"""Sample responses to a file's prompts, and write its rows again with a column of them."""

import argparse

from megaflow.cli.words import FILE_KEYS, add_words, load_words

_KEYS = (
    *FILE_KEYS,
    *(f"data.{name}" for name in "train_files max_prompt_length filter_overlong_prompts truncation".split()),
    *(f"model.{name}" for name in "path dtype trust_remote_code".split()),
    *(f"trainer.{name}" for name in "device nnodes n_gpus_per_node seed call_timeout_s".split()),
    "placement.timeout_s",
    *(
        f"rollout.{name}"
        for name in (
            "n temperature top_p top_k deterministic tensor_model_parallel_size expert_parallel_size "
            "gpu_memory_utilization max_num_seqs engine_kwargs"
        ).split()
    ),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "megaflow generate [RECIPE] model.path=MODEL data.path=IN data.output_path=OUT [key=value ...]"
    add_words(parser)


def run(arguments: argparse.Namespace) -> None:
    config = load_words(arguments, "generate", _KEYS)

    from megaflow.offline.generate import generate

    generate(config, arguments.overwrite)
