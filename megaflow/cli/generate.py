"""Sample responses to a file's prompts, and write its rows again with a column of them."""

import argparse

from megaflow.cli.recipe import add_words, load_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "megaflow generate [RECIPE] model.path=MODEL data.path=IN data.output_path=OUT [key=value ...]"
    add_words(parser)


def run(arguments: argparse.Namespace) -> None:
    config = load_words(arguments, "generate")

    from megaflow.offline.generate import generate

    generate(config, arguments.overwrite)
