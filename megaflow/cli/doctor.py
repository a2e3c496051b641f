"""Check this machine's packages, GPUs, network, shared memory and disk."""

import argparse
from pathlib import Path

from megaflow.errors import RunError
from megaflow.tracking.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", nargs="?", type=Path, default=".", help="where runs will be kept")


def run(arguments: argparse.Namespace) -> None:
    from megaflow.planning.doctor import examine

    findings = examine(arguments.folder.absolute())
    for finding in findings:
        say(
            f"{finding.state:<9}{finding.subject:<20}{finding.fact}"
            + (f"\n{'':<29}-> {finding.fix}" if finding.fix else "")
        )
    if problems := [finding.subject for finding in findings if finding.state == "problem"]:
        raise RunError(f"this machine is not ready: see {', '.join(problems)}")
