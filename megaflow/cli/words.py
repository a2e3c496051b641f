"""The `[RECIPE] [key=value ...]` of the commands that read only some of the keys."""

import argparse
import os

from megaflow.cli.recipe import add_recipe, read_config
from megaflow.config.schema import Config
from megaflow.errors import refuse


def add_words(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace data.output_path, once the new one is whole")


def load_words(arguments: argparse.Namespace, command: str) -> Config:
    """Read the config. A recipe may be one for training, but an override must be one that the command reads."""
    from megaflow.config.keys import VERL_PREFIX, keys_read_by
    from megaflow.config.verl.translate import is_foreign, todays_name

    config = read_config(arguments)
    keys = keys_read_by(command)
    overrides = [word for word in arguments.words if "=" in word and not os.path.isfile(word)]
    names = [todays_name(text.lstrip("+").partition("=")[0].removeprefix(VERL_PREFIX)) for text in overrides]
    refuse(
        f"{name} has no effect on megaflow {command}"
        for name in names
        if not is_foreign(name)
        and not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)
    )
    return config
