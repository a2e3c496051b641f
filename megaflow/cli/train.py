"""Train a model from a recipe and key=value overrides."""

import argparse
import os
import signal
from typing import TYPE_CHECKING

from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.imports import import_for_good

if TYPE_CHECKING:
    from megaflow.config.load import Loaded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"{parser.prog} [RECIPE] [key=value ...]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE, key=value",
        help="a shipped recipe's name (such as quickstart) or a YAML file, then overrides such as actor.optim.lr=1e-6",
    )
    parser.add_argument("--config_path", "--config-path", metavar="FILE", help="a YAML file, in place of RECIPE")
    parser.add_argument("--config-name", metavar="NAME", help="as in verl: a file in the folder --config-path")


def run(arguments: argparse.Namespace) -> None:
    from megaflow.flows.signals import stop_requests

    with stop_requests() as stop:
        loaded = read_words(arguments)
        import_for_good("megaflow.flows.setup", "transformers.models.auto.tokenization_auto")

        from megaflow.flows.setup import prepare

        setup = prepare(loaded.config, loaded.faults, loaded.translation.notes())

        from megaflow.flows.launch import train

        is_cut_short = train(setup, stop)
    if is_cut_short and stop.signal:  # a shell's status for that signal: the run is saved, but it is not finished
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)


def read_config(arguments: argparse.Namespace) -> Config:
    from megaflow.config.load import accepted

    return accepted(read_words(arguments))


def read_words(arguments: argparse.Namespace) -> "Loaded":
    from megaflow.config.load import read_settings
    from megaflow.config.recipe import VERL_BASES

    recipe, overrides = arguments.config_path, arguments.words
    if name := getattr(arguments, "config_name", None):
        stem = name.removesuffix(".yaml")
        recipe = os.path.join(recipe or "", f"{stem}.yaml")
        if stem in VERL_BASES:
            recipe, overrides = None, [f"flow={VERL_BASES[stem]}", *overrides]
    if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])):
        if recipe:
            raise UserError(f"give either the recipe {overrides[0]} or --config_path, not both")
        recipe, *overrides = overrides
    return read_settings(recipe, overrides)
