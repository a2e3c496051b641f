"""Train a model from a recipe and key=value overrides."""

import argparse
import signal

from megaflow.cli.recipe import add_recipe, read_words
from megaflow.imports import import_for_good


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: argparse.Namespace) -> None:
    from megaflow.run.signals import stop_requests

    with stop_requests() as stop:
        loaded = read_words(arguments)
        import_for_good("megaflow.preflight.setup", "transformers.models.auto.tokenization_auto")

        from megaflow.preflight.setup import prepare

        setup = prepare(loaded.config, loaded.faults, loaded.translation.notes())

        from megaflow.run.launch import train

        is_cut_short = train(setup, stop)
    if is_cut_short and stop.signal:  # a shell's status for that signal: the run is saved, but it is not finished
        raise KeyboardInterrupt if stop.signal == signal.SIGINT else SystemExit(128 + stop.signal)
