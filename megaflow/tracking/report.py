"""One run or several, live or finished, as one HTML page that loads nothing else."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from megaflow.config.keys import SOURCES
from megaflow.errors import UserError
from megaflow.tracking import charts
from megaflow.tracking.console import duration, printable
from megaflow.tracking.folder import validation_files
from megaflow.tracking.logged import LoggedRun, read_runs

_PARTS = "Parts of the reward"
_BY_SOURCE = "Reward by data source"
_FAILED_CALLS = "Failed calls of the reward"
_CURVES = {
    "Validation": "val-core/* val/loss val/accuracy",
    "Reward": "critic/score/mean",
    _PARTS: "reward/*/mean",
    _BY_SOURCE: "train-source/*/score/mean",
    "Groups with no signal": "train/no_signal_ratio",
    _FAILED_CALLS: "reward/errors reward/timeouts",
    "Cost": "cost/score/mean",
    "Lagrange multiplier": "*/lambda",
    "Loss": "train/loss actor/pg_loss",
    "Accuracy": "train/accuracy",
    "Response length": "response_length/mean response_length/max",
    "Responses cut off": "response_length/clip_ratio",
    "Turns": "num_turns/mean num_turns/max",
    "Failures of agents and tools": "agent/failed_episodes agent/tool_* agent/bad_calls",
    "Entropy": "actor/entropy",
    "KL": "actor/kl_loss actor/reward_kl_penalty",
    "Distillation": "distillation/loss",
    "Value loss": "*critic/vf_loss",
    "Gradient norm": "*/grad_norm",
    "Log-prob gap": "training/rollout_logprob_gap",
    "Tokens a second a device": "perf/throughput",
    "MFU": "perf/mfu/*",
    "GPU memory, GiB": "perf/gpu_memory_used_gb perf/max_memory_allocated_gb",
}
_SAMPLES = 12
_CHARACTERS = 40_000
_MOST_METRICS = len(charts.COLOURS)  # under one title
_RESUME_COLOUR = "#59636e"
_NOT_SET = "(not in its config)"


def report(*folders: Path) -> str:
    runs = read_runs(folders)
    if len(runs) > len(charts.COLOURS):
        raise UserError(f"a report compares at most {len(charts.COLOURS)} runs, and these are {len(runs)}")
    latest = [run.latest() for run in runs]
    phases = _phase_names(runs)
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True).from_string(template)
    return page.render(
        runs=[_overview(run, colour, phases) for run, colour in _coloured(runs)],
        differences=_differences(runs) if len(runs) > 1 else {},
        curves=list(_compared_curves(runs) if len(runs) > 1 else _curves(runs[0])),
        undrawn=[metric for _, metrics in _metrics_by_title(runs) for metric in metrics[_MOST_METRICS:]],
        latest={name: [values.get(name) for values in latest] for name in sorted(set().union(*latest))},
    )


def _overview(run: LoggedRun, colour: str, phases: list[str]) -> dict[str, Any]:
    return {
        "name": run.name,
        "colour": colour,
        "step": run.rows[-1]["step"] if run.rows else 0,
        "is_finished": (run.folder / "final").exists(),
        "time": duration(sum(row["timing_s/step"] for row in run.timed_rows)),
        "resumed_after": run.resumed_after,
        "phases": _phases(run, phases),
        "validations": list(_validations(run)),
        "groups": list(_groups(run)),
        "config": run.config_text,
    }


def _differences(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    """Return each run's value of each key on which they differ, unless that key only follows another."""
    settings = [run.settings() for run in runs]
    keys = dict.fromkeys(key for values in settings for key in values if key != "trainer.default_local_dir")
    by_key = {key: [_setting_text(values.get(key, _NOT_SET)) for values in settings] for key in keys}
    differing = {key: texts for key, texts in by_key.items() if len(set(texts)) > 1}
    return {key: texts for key, texts in differing.items() if texts != differing.get(SOURCES.get(key, ""))}


def _setting_text(value: Any) -> str:
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else printable(str(value))


def _metrics_by_title(runs: Sequence[LoggedRun]) -> Iterator[tuple[str, list[str]]]:
    """Yield the metrics that are worth a curve."""
    names = dict.fromkeys(name for run in runs for name in run.metric_names)
    for title, patterns in _CURVES.items():
        chosen = [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns.split())]
        if title == _FAILED_CALLS:
            chosen = [name for name in chosen if any(row.get(name) for run in runs for row in run.rows)]
        if len(chosen) > (1 if title == _BY_SOURCE else 0):
            yield title, chosen


def _curves(run: LoggedRun) -> Iterator[dict[str, Any]]:
    """Yield a chart for each title, with a colour for each of its metrics. The reward's parts differ in scale."""
    resumes = [(step, _RESUME_COLOUR) for step in run.resumed_after]
    for title, metrics in _metrics_by_title([run]):
        shown = metrics[:_MOST_METRICS]
        for together in [[metric] for metric in shown] if title == _PARTS else [shown]:
            legend = list(zip(together, charts.COLOURS, strict=False))
            lines = [charts.Line(run.rows, metric, colour) for metric, colour in legend]
            yield {"title": title, "legend": legend, "svg": charts.svg(charts.lines(lines, resumes))}


def _compared_curves(runs: Sequence[LoggedRun]) -> Iterator[dict[str, Any]]:
    """Yield a chart for each metric, with a colour for each run that has it."""
    for title, metrics in *_metrics_by_title(runs), ("Seconds a step", ["timing_s/step"]):
        for metric in metrics[:_MOST_METRICS]:
            shown = [(run, colour) for run, colour in _coloured(runs) if metric in run.metric_names]
            lines = [charts.Line(run.rows, metric, colour) for run, colour in shown]
            resumes = [(step, colour) for run, colour in shown for step in run.resumed_after]
            legend = [(run.name, colour) for run, colour in shown]
            if shown:
                svg = charts.svg(charts.lines(lines, resumes))
                yield {"title": title, "metric": metric, "legend": legend, "svg": svg}


def _coloured(runs: Sequence[LoggedRun]) -> Iterator[tuple[LoggedRun, str]]:
    return zip(runs, charts.COLOURS, strict=False)


def _phase_names(runs: Sequence[LoggedRun]) -> list[str]:
    """Return the phases with the longest first. Each has its place, and so its colour, in every run's chart."""
    names = {name for run in runs for name in run.metric_names if name.rpartition("/")[0] == "timing_s"}
    totals = {name: sum(row.get(name) or 0 for run in runs for row in run.timed_rows) for name in sorted(names)}
    no_phases = "timing_s/step", "timing_s/slow_groups"  # the sum of them, and a part of `gen`
    return sorted((name for name in totals if name not in no_phases), key=lambda name: -totals[name])


def _phases(run: LoggedRun, phases: list[str]) -> dict[str, Any] | None:
    steps = run.timed_rows
    if not steps or not phases:
        return None
    means = {name: fmean(row.get(name) or 0 for row in steps) for name in phases}
    legend = [
        (f"{name.removeprefix('timing_s/')} {means[name]:.2f} s", charts.COLOURS[index % len(charts.COLOURS)])
        for index, name in enumerate(phases)
        if name in run.metric_names
    ]
    return {"legend": legend, "svg": charts.svg(charts.stack(steps, phases))}


def _validations(run: LoggedRun) -> Iterator[dict[str, Any]]:
    """Yield some samples of the latest validation, and of the first."""
    steps = sorted(validation_files(run.folder))
    for step in dict.fromkeys(steps[-1:] + steps[:1]):
        records = run.samples(f"val_{step}")
        few = records[:: len(records) // _SAMPLES or 1][:_SAMPLES]
        rows = [[_text(record.get(name)) for name in ("question", "output", "gts", "score")] for record in few]
        if rows:
            yield {"step": step, "rows": rows}


def _groups(run: LoggedRun) -> Iterator[dict[str, Any]]:
    """Yield the latest step's saved groups, each with its best response first."""
    by_prompt = defaultdict(list)
    for record in run.samples("train_latest"):
        by_prompt[_text(record.get("group")), _text(record.get("question"))].append(record)
    for (_, question), records in by_prompt.items():
        records.sort(key=lambda record: (-_number(record, "advantage"), -_number(record, "score")))
        responses = [
            {name: _text(record.get(name)) for name in ("output", "score", "advantage", "status")}
            | {"direction": _direction(_number(record, "advantage"))}
            for record in records
        ]
        facts = {name: _text(records[0].get(name)) for name in ("step", "gts", "data_source")}
        yield facts | {"question": question, "responses": responses}


def _number(record: dict[str, Any], name: str) -> float:
    return value if isinstance(value := record.get(name), int | float) else 0


def _direction(advantage: float) -> str:
    return "up" if advantage > 0 else "down" if advantage < 0 else "level"


def _text(value: Any) -> str:
    text = printable(f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value))
    return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS // 2]}\n[...]\n{text[-_CHARACTERS // 2 :]}"
