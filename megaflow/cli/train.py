"""Train a model from a recipe and key=value overrides."""

import argparse

from megaflow.cli.recipe import add_recipe, read_words
from megaflow.imports import import_without_gc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: argparse.Namespace) -> None:
    from megaflow.run.signals import stop_requests

    with stop_requests() as stop:
        loaded = read_words(arguments)
        import_without_gc("megaflow.preflight.setup", "transformers.models.auto.tokenization_auto")

        from megaflow.preflight.setup import prepare

        setup = prepare(loaded.config, loaded.faults, loaded.translation.notes())

        from megaflow.run.launch import train

        outcome = train(setup, stop)
    if outcome.is_cut_short:
        stop.pass_on()
