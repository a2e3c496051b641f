"""Write a run's curves, time by phase and responses as one HTML page, or compare several runs."""

import argparse
from pathlib import Path

from megaflow.errors import UserError
from megaflow.tracking.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN_FOLDER", type=Path, help="of a live or a finished run")
    parser.add_argument("others", metavar="OTHER", type=Path, nargs="*", help="further run folders to compare with it")
    parser.add_argument(
        "--output", metavar="FILE", type=Path, help="the page (default: RUN_FOLDER/report.html, or comparison.html)"
    )


def run(arguments: argparse.Namespace) -> None:
    from megaflow.tracking.report import report

    page = report(arguments.folder, *arguments.others)
    target = arguments.output or arguments.folder / ("comparison.html" if arguments.others else "report.html")
    if target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output {target} should end in .html")
    try:
        target.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"cannot write {target}: {error.strerror}; choose another place with --output") from None
    say(f"wrote {target}")
