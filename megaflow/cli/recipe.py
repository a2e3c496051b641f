"""Parse the `[RECIPE] [key=value ...]` that most commands take."""

import argparse
import os
from typing import TYPE_CHECKING

from megaflow.config.schema import Config
from megaflow.errors import UserError, refuse

if TYPE_CHECKING:
    from megaflow.config.load import Loaded


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.usage = parser.usage or f"{parser.prog} [RECIPE] [key=value ...]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE, key=value",
        help="a shipped recipe's name (such as quickstart) or a YAML file, then overrides such as rollout.n=8",
    )
    parser.add_argument("--config_path", "--config-path", metavar="FILE", help="a YAML file, in place of RECIPE")
    parser.add_argument("--config-name", metavar="NAME", help="as in verl: a file in the folder --config-path")


def read_config(arguments: argparse.Namespace) -> Config:
    from megaflow.config.load import accepted

    return accepted(read_words(arguments))


def read_words(arguments: argparse.Namespace) -> "Loaded":
    from megaflow.config.load import read_settings
    from megaflow.config.recipe import VERL_BASES

    recipe = arguments.config_path
    overrides = arguments.words
    if arguments.config_name:
        stem = arguments.config_name.removesuffix(".yaml")
        recipe = os.path.join(recipe or "", f"{stem}.yaml")
        if stem in VERL_BASES:
            recipe = None
            overrides = [f"flow={VERL_BASES[stem]}", *overrides]
    if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])):
        if recipe:
            raise UserError(f"give either the recipe {overrides[0]} or --config_path, not both")
        recipe, *overrides = overrides
    return read_settings(recipe, overrides)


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
