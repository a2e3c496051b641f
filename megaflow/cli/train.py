"""Train a model from a recipe and key=value overrides."""

import argparse
import os
import signal

from megaflow.config.schema import Config
from megaflow.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "megaflow train [RECIPE] [key=value ...]"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE, key=value",
        help="a shipped recipe's name (such as quickstart) or a YAML file, then overrides such as actor.optim.lr=1e-6",
    )
    parser.add_argument("--config_path", metavar="FILE", help="a YAML file, in place of RECIPE")


def run(arguments: argparse.Namespace) -> None:
    from megaflow.flows.signals import stop_requests

    with stop_requests() as stop:
        config = read_config(arguments)

        from megaflow.flows.setup import prepare

        setup = prepare(config)

        from megaflow.flows.launch import train

        is_cut_short = train(setup, stop)
    if is_cut_short and stop.signal:  # a shell's status for that signal: the run is saved, but it is not finished
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)


def read_config(arguments: argparse.Namespace) -> Config:
    from megaflow.config.load import load_config

    recipe, overrides = arguments.config_path, arguments.words
    if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])):
        if recipe:
            raise UserError(f"give either the recipe {overrides[0]} or --config_path, not both")
        recipe, *overrides = overrides
    return load_config(recipe, overrides)
