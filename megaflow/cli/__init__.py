"""The `megaflow` command. Commands import what they need when they run, so that `--help` is quick."""

import argparse
import io
import sys
from collections.abc import Sequence

from megaflow.cli import convert, doctor, evaluate, generate, plan, preview, report, train
from megaflow.cli.status import exit_status

_COMMANDS = {
    "train": train,
    "plan": plan,
    "preview": preview,
    "generate": generate,
    "eval": evaluate,
    "convert": convert,
    "report": report,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on stderr: users' text must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("megaflow", description="RL post-training on Ray, Megatron-Core and SGLang.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    if not argv or argv[0] not in _COMMANDS:
        parser.parse_args(argv)  # shows the help or the mistake, and exits
    arguments = commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return exit_status(lambda: _COMMANDS[argv[0]].run(arguments))
