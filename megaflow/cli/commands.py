"""What each command does with its parsed arguments. A command's docstring is its line in the help.

Commands import what they need when they run, so that `--help` and mistakes in the config are answered quickly.
"""

import json
import math
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from megaflow.config.schema import Config
from megaflow.errors import RunError, UserError, refuse
from megaflow.imports import import_without_gc
from megaflow.tracking.console import notice, printable, say

if TYPE_CHECKING:
    from megaflow.config.load import Loaded
    from megaflow.planning.doctor import Finding

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def train(arguments: Namespace) -> None:
    """Train a model from a recipe and key=value overrides."""
    from megaflow.run.signals import stop_requests

    with stop_requests() as stop:
        loaded = read_recipe(arguments)
        import_without_gc("megaflow.preflight.setup", "transformers.models.auto.tokenization_auto")

        from megaflow.preflight.setup import prepare

        setup = prepare(loaded.config, loaded.faults, loaded.translation.notes())

        from megaflow.run import launch

        outcome = launch.train(setup, stop)
    if outcome.is_cut_short:
        stop.pass_on()


def plan(arguments: Namespace) -> None:
    """Check and explain a run, with no Ray, GPU or weights."""
    loaded = read_recipe(arguments)

    from megaflow.planning.facts import facts_of
    from megaflow.planning.text import lines_of
    from megaflow.preflight.review import review
    from megaflow.run.resume import planned_start

    with redirect_stdout(sys.stderr):  # users' files may print as they are imported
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


def preview(arguments: Namespace) -> None:
    """Show the first rows as the model gets them, with the trained tokens marked. It needs no weights."""
    if arguments.rows < 1:
        raise UserError(f"--rows {arguments.rows} should be at least 1")
    config = read_recipe(arguments).accepted()

    from megaflow.planning.preview import first_rows

    with redirect_stdout(sys.stderr):  # users' files may print as they are imported
        sequences, notes = first_rows(config, min(arguments.rows, sys.maxsize))
    for line in notes:
        notice(line)
    if arguments.json:
        print(json.dumps([sequence.as_json() for sequence in sequences]))
        return
    for sequence in sequences:
        say(f"--- {sequence.title}: {sequence.tokens} tokens")
        print(printable("".join(f"⟦{text}⟧" if is_trained else text for text, is_trained in sequence.stretches)))


def generate(arguments: Namespace) -> None:
    """Sample responses to a file's prompts, and write its rows again with a column of them."""
    config = _offline_config(arguments, "generate")

    from megaflow.offline.generate import generate

    generate(config, arguments.overwrite)


def evaluate(arguments: Namespace) -> None:
    """Score a file of responses with a built-in scorer or your own reward."""
    config = _offline_config(arguments, "eval")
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


def convert(arguments: Namespace) -> None:
    """Convert a checkpoint to a Hugging Face folder, or a model to a Megatron checkpoint."""
    import torch

    from megaflow.offline.convert.conversion import convert

    dtype = getattr(torch, DTYPES.get(arguments.dtype, arguments.dtype)) if arguments.dtype else None
    # A scheduler's SIGTERM cleans up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = arguments.to, dtype, arguments.overwrite, arguments.hf_config, arguments.base
        convert(arguments.source, arguments.target, *options)
    finally:
        signal.signal(signal.SIGTERM, previous)


def report(arguments: Namespace) -> None:
    """Write a run's curves, time by phase and responses as one HTML page, or compare several runs."""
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


def doctor(arguments: Namespace) -> None:
    """Check this machine's packages, GPUs, compilers, network, memory and disk."""
    from megaflow.planning.doctor import examine

    folder = arguments.folder.absolute()
    problems = _show_findings(examine(folder))
    if arguments.run:  # imported only now, so that a broken package is named before it fails
        from megaflow.planning.rehearsal import rehearse

        problems += _show_findings(rehearse(folder))
    if problems:
        raise RunError(f"this machine is not ready: see {', '.join(problems)}")


BY_NAME = {
    "train": train,
    "plan": plan,
    "preview": preview,
    "generate": generate,
    "eval": evaluate,
    "convert": convert,
    "report": report,
    "doctor": doctor,
}


def _show_findings(findings: Iterable["Finding"]) -> list[str]:
    """Print each finding as it comes. Return the subjects of those that are problems."""
    problems = []
    for finding in findings:
        say(f"{finding.state:<9}{finding.subject:<20}{finding.fact}")
        if finding.fix:
            say(f"{'':<29}-> {finding.fix}")
        if finding.state == "problem":
            problems.append(finding.subject)
    return problems


def read_recipe(arguments: Namespace) -> "Loaded":
    """Compose the config of `[RECIPE] [key=value ...]`, or of verl's `--config-path` and `--config-name`."""
    from megaflow.config.load import read_settings
    from megaflow.config.recipe import VERL_BASES

    recipe = arguments.config_path
    overrides = arguments.words
    if arguments.config_name:
        stem = arguments.config_name.removesuffix(".yaml")
        recipe = os.path.join(recipe or "", f"{stem}.yaml")
        if stem in VERL_BASES:
            recipe = None
            overrides = [f"flow={VERL_BASES[stem]}", *overrides]
    if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])):
        if recipe:
            raise UserError(f"give either the recipe {overrides[0]} or --config_path, not both")
        recipe, *overrides = overrides
    return read_settings(recipe, overrides)


def _offline_config(arguments: Namespace, command: str) -> Config:
    """Read the config. A recipe may be one for training, but an override must be one that the command reads."""
    from megaflow.config.keys import VERL_PREFIX, keys_read_by
    from megaflow.config.verl.translate import is_foreign, todays_name

    config = read_recipe(arguments).accepted()
    keys = keys_read_by(command)
    overrides = [word for word in arguments.words if "=" in word and not os.path.isfile(word)]
    names = [todays_name(text.lstrip("+").partition("=")[0].removeprefix(VERL_PREFIX)) for text in overrides]
    refuse(
        f"{name} has no effect on megaflow {command}"
        for name in names
        if not is_foreign(name)
        and not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)
    )
    return config
