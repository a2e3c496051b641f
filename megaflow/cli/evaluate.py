"""Score a file of responses with a built-in scorer or your own reward."""

import argparse
import json
import math
import sys
from contextlib import redirect_stdout

from megaflow.cli.recipe import add_words, load_words
from megaflow.imports import import_without_gc
from megaflow.tracking.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "megaflow eval [RECIPE] data.path=IN [data.output_path=OUT] [key=value ...] [--json]"
    add_words(parser)
    parser.add_argument("--json", action="store_true", help="print one flat JSON object instead of a table")


def run(arguments: argparse.Namespace) -> None:
    config = load_words(arguments, "eval")
    import_without_gc("megaflow.offline.evaluate")

    from megaflow.offline.evaluate import Evaluation

    with redirect_stdout(sys.stderr):  # a reward file may print on import
        metrics = Evaluation(config, arguments.overwrite).run()
    if arguments.json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in metrics.items()}))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        say(f"{name:<{width}}  {value if isinstance(value, int) else format(value, '.4f'):>8}")
