"""The `megaflow` command: its flags, and the exit status of a failure. `commands.py` has what each command does."""

import argparse
import io
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from megaflow.cli import commands
from megaflow.config.secrets import hiding_secrets, scrubbed, without_secrets
from megaflow.errors import RunError, UserError
from megaflow.tracking.console import printable

# The commands that take a recipe, each with its usage.
_RECIPE_USAGES = {
    "train": "[RECIPE] [key=value ...]",
    "plan": "[RECIPE] [key=value ...]",
    "preview": "[RECIPE] [key=value ...] [--rows N] [--json]",
    "generate": "[RECIPE] model.path=MODEL data.path=IN data.output_path=OUT [key=value ...]",
    "eval": "[RECIPE] data.path=IN [data.output_path=OUT] [key=value ...] [--json]",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):  # as on stderr: users' text must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser("megaflow", description="RL post-training on Ray, Megatron-Core and SGLang.")
    parsers = add_commands(parser)
    if not argv or argv[0] not in parsers:
        parser.parse_args(argv)  # shows the help or the mistake, and exits
    arguments = parsers[argv[0]].parse_intermixed_args(argv[1:])
    return exit_status(lambda: commands.BY_NAME[argv[0]](arguments))


def add_commands(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    """Give the parser every command with its flags. Return each command's own parser, by its name."""
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in commands.BY_NAME.items():
        subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
    parsers = subparsers.choices
    for name, usage in _RECIPE_USAGES.items():
        add_recipe(parsers[name], usage)

    add = parsers["plan"].add_argument
    add("--json", action="store_true", help="print one JSON object, with every rank and key")
    add("--response", action="append", metavar="TEXT", help="also try the reward on this response; may be repeated")
    add(
        "--mean-response-length",
        type=float,
        metavar="TOKENS",
        help="estimate times for responses of this mean length; by default, half of data.max_response_length",
    )

    add = parsers["preview"].add_argument
    add("--rows", type=int, default=3, metavar="N", help="how many rows to show (default: 3)")
    add("--json", action="store_true", help="print a list, with an object for each sequence")

    for name in "generate", "eval":
        add = parsers[name].add_argument
        add("--overwrite", action="store_true", help="replace data.output_path, once the new one is whole")
    parsers["eval"].add_argument("--json", action="store_true", help="print one flat JSON object instead of a table")

    add = parsers["report"].add_argument
    add("folder", metavar="RUN_FOLDER", type=Path, help="of a live or a finished run")
    add("others", metavar="OTHER", type=Path, nargs="*", help="further run folders to compare with it")
    add("--output", metavar="FILE", type=Path, help="the page (default: RUN_FOLDER/report.html, or comparison.html)")

    add = parsers["doctor"].add_argument
    add("folder", metavar="FOLDER", nargs="?", type=Path, default=".", help="where runs will be kept")
    add("--run", action="store_true", help="also train a tiny model on this node's devices, which takes a few minutes")

    _add_conversion(parsers["convert"])
    return parsers


def add_recipe(parser: argparse.ArgumentParser, usage: str) -> None:
    """Add the arguments `[RECIPE] [key=value ...]`. `usage` is what the help shows after the command's name."""
    parser.usage = f"{parser.prog} {usage}"
    parser.add_argument(
        "words",
        nargs="*",
        metavar="RECIPE, key=value",
        help="a shipped recipe's name (such as quickstart) or a YAML file, then overrides such as rollout.n=8",
    )
    parser.add_argument("--config_path", "--config-path", metavar="FILE", help="a YAML file, in place of RECIPE")
    parser.add_argument("--config-name", metavar="NAME", help="as in verl: a file in the folder --config-path")


def _add_conversion(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a run, step or role folder of megaflow or verl, a Megatron-Core checkpoint, or a Hugging Face model",
    )
    parser.add_argument("target", metavar="TARGET", type=Path, help="the folder to write")
    parser.add_argument(
        "--to",
        choices=("hf", "megatron", "adapter"),
        default="hf",
        help="the format to write (default: hf); adapter is PEFT's, for a LoRA checkpoint, which the others merge",
    )
    parser.add_argument(
        "--dtype",
        choices=(*commands.DTYPES.values(), *commands.DTYPES),
        metavar="D",
        help="bfloat16, float16 or float32 (default: each tensor keeps its own)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace TARGET, once the new one is whole")
    parser.add_argument(
        "--hf_config", metavar="DIR", type=Path, help="a folder with config.json and the tokenizer, if SOURCE has none"
    )
    parser.add_argument("--base", metavar="MODEL", help="the model that a LoRA run began with, if it has moved")


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command with secrets hidden from its output. Turn an expected failure into a message and a status."""
    sys.excepthook = _show_traceback
    try:
        with hiding_secrets():
            return command() or 0
    except (UserError, RunError) as error:
        print(printable(without_secrets(f"megaflow: {error}")), file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        print("megaflow: interrupted", file=sys.stderr)
        return 130


def _show_traceback(kind: type[BaseException], error: BaseException, frames: object) -> None:
    """Print an unexpected exception without secrets, which one from a user's flow may quote."""
    sys.stderr.write(printable(scrubbed("".join(traceback.format_exception(error)))))
