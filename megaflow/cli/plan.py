"""Check and explain a run, with no Ray, GPU or weights."""

import argparse
import contextlib
import json
import sys

from megaflow.cli.recipe import add_recipe, read_words
from megaflow.errors import refuse
from megaflow.tracking.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every rank and key")
    parser.add_argument(
        "--response", action="append", metavar="TEXT", help="also try the reward on this response; may be repeated"
    )
    parser.add_argument(
        "--mean-response-length",
        type=float,
        metavar="TOKENS",
        help="estimate times for responses of this mean length; by default, half of data.max_response_length",
    )


def run(arguments: argparse.Namespace) -> None:
    loaded = read_words(arguments)

    from megaflow.planning.facts import facts_of
    from megaflow.planning.text import lines_of
    from megaflow.preflight.review import review
    from megaflow.run.resume import planned_start

    with contextlib.redirect_stdout(sys.stderr):  # users' files may print as they are imported
        found = review(loaded.config, loaded.faults, is_plan=True)
    if not found.faults:
        with found.collecting():
            found.notes += planned_start(found)
    found.notes[:0] = loaded.translation.notes(most_keys=None) if arguments.json else loaded.translation.notes()
    facts = facts_of(found, arguments.response or (), loaded.translation.given, arguments.mean_response_length)
    if arguments.json:
        print(json.dumps(facts))
    else:
        for line in lines_of(facts):
            say(line)
    refuse(found.faults)
