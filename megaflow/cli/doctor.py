"""Check this machine's packages, GPUs, compilers, network, memory and disk."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megaflow.errors import RunError
from megaflow.tracking.console import say

if TYPE_CHECKING:
    from megaflow.planning.doctor import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", type=Path, default=".", help="where runs will be kept")
    parser.add_argument(
        "--run", action="store_true", help="also train a tiny model on this node's devices, which takes a few minutes"
    )


def run(arguments: argparse.Namespace) -> None:
    problems = []
    for finding in _findings(arguments.folder.absolute(), arguments.run):
        say(f"{finding.state:<9}{finding.subject:<20}{finding.fact}")
        if finding.fix:
            say(f"{'':<29}-> {finding.fix}")
        if finding.state == "problem":
            problems.append(finding.subject)
    if problems:
        raise RunError(f"this machine is not ready: see {', '.join(problems)}")


def _findings(folder: Path, runs: bool) -> Iterator["Finding"]:
    from megaflow.planning.doctor import examine

    yield from examine(folder)
    if runs:  # imported only now, so that a broken package is named before it fails
        from megaflow.planning.rehearsal import rehearse

        yield from rehearse(folder)
