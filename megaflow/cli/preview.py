"""Show the first rows as the model gets them, with the trained tokens marked. It needs no weights."""

import argparse
import contextlib
import json
import sys

from megaflow.cli.recipe import add_recipe, read_config
from megaflow.errors import UserError
from megaflow.tracking.console import notice, printable, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "megaflow preview [RECIPE] [key=value ...] [--rows N] [--json]"
    add_recipe(parser)
    parser.add_argument("--rows", type=int, default=3, metavar="N", help="how many rows to show (default: 3)")
    parser.add_argument("--json", action="store_true", help="print a list, with an object for each sequence")


def run(arguments: argparse.Namespace) -> None:
    if arguments.rows < 1:
        raise UserError(f"--rows {arguments.rows} should be at least 1")
    config = read_config(arguments)

    from megaflow.planning.preview import preview

    with contextlib.redirect_stdout(sys.stderr):  # users' files may print as they are imported
        sequences, notes = preview(config, min(arguments.rows, sys.maxsize))
    for line in notes:
        notice(line)
    if arguments.json:
        objects = [
            {
                "row": sequence.row,
                "text": "".join(stretch.text for stretch in sequence.stretches),
                "trained": [stretch.text for stretch in sequence.stretches if stretch.is_trained],
            }
            for sequence in sequences
        ]
        print(json.dumps(objects))
        return
    for sequence in sequences:
        say(f"--- {sequence.title}: {sequence.tokens} tokens")
        print(printable("".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in sequence.stretches)))
