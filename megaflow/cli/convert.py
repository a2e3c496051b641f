"""Convert a checkpoint to a Hugging Face folder, or a model to a Megatron checkpoint."""

import argparse
import signal
from pathlib import Path

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a run, step or role folder of megaflow or verl, a Megatron-Core checkpoint, or a Hugging Face model",
    )
    parser.add_argument("target", metavar="TARGET", type=Path, help="the folder to write")
    parser.add_argument(
        "--to",
        choices=("hf", "megatron", "adapter"),
        default="hf",
        help="the format to write (default: hf); adapter is PEFT's, for a LoRA checkpoint, which the others merge",
    )
    parser.add_argument(
        "--dtype",
        choices=(*_DTYPES.values(), *_DTYPES),
        metavar="D",
        help="bfloat16, float16 or float32 (default: each tensor keeps its own)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace TARGET, once the new one is whole")
    parser.add_argument(
        "--hf_config", metavar="DIR", type=Path, help="a folder with config.json and the tokenizer, if SOURCE has none"
    )
    parser.add_argument("--base", metavar="MODEL", help="the model that a LoRA run began with, if it has moved")


def run(arguments: argparse.Namespace) -> None:
    import torch

    from megaflow.offline.convert.conversion import convert

    dtype = getattr(torch, _DTYPES.get(arguments.dtype, arguments.dtype)) if arguments.dtype else None
    # A scheduler's SIGTERM cleans up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = arguments.to, dtype, arguments.overwrite, arguments.hf_config, arguments.base
        convert(arguments.source, arguments.target, *options)
    finally:
        signal.signal(signal.SIGTERM, previous)
