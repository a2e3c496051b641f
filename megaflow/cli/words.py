"""The `[RECIPE] [key=value ...]` of the commands that read only some of the keys."""

import argparse
import os
from collections.abc import Sequence

from megaflow.cli.recipe import add_recipe, read_config
from megaflow.config.schema import Config
from megaflow.errors import refuse

# What both `generate` and `eval` read.
FILE_KEYS = tuple(
    f"data.{name}"
    for name in (
        "path output_path prompt_key response_key reward_fn_key data_source_key reward_model_key ground_truth_key "
        "text_as_chat apply_chat_template_kwargs max_response_length"
    ).split()
)


def add_words(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace data.output_path, once the new one is whole")


def load_words(arguments: argparse.Namespace, command: str, keys: Sequence[str]) -> Config:
    """A recipe may be one for training, but an override must be among `keys` or below one of them."""
    from megaflow.config.keys import VERL_PREFIX
    from megaflow.config.verl.translate import is_foreign, todays_name

    config = read_config(arguments)
    overrides = [word for word in arguments.words if "=" in word and not os.path.isfile(word)]
    names = [todays_name(text.lstrip("+").partition("=")[0].removeprefix(VERL_PREFIX)) for text in overrides]
    refuse(
        f"{name} has no effect on megaflow {command}"
        for name in names
        if not is_foreign(name)
        and not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)
    )
    return config
