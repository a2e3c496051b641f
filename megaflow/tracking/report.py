"""One run or several, live or finished, as one HTML page that loads nothing else."""

import io
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import matplotlib
import yaml
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from megaflow.config.keys import SOURCES
from megaflow.config.saved import saved_values
from megaflow.errors import UserError
from megaflow.tracking.console import duration, printable
from megaflow.tracking.folder import CONFIG_FILE, METRICS_FILE, logged_rows, resumed_steps, validation_files

COLOURS = (
    "#2f6fb7 #e08a1e #3d9a6b #c4494f #8565b8 #8a6a52 #d16fb0 #4aa8b8 #a3a53a #7f7f7f #9cc3ea #f3c98b #1f3a4d #a8d8b9"
).split()
_MOST_POINTS = 400
_CURVES_SIZE = 4.2, 2.3

type Rows = Sequence[Mapping[str, Any]]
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
_MOST_METRICS = len(COLOURS)  # under one title
_RESUME_COLOUR = "#59636e"
_NOT_SET = "(not in its config)"


def _line_chart(lines: Sequence[tuple[Rows, str, str]], resumes: Sequence[tuple[int, str]]) -> str:
    """Return an SVG chart. A line is a run's rows, a metric and a colour, and a resume is a step and a colour."""
    axes = _axes(_CURVES_SIZE)
    for rows, metric, colour in lines:
        steps, values = _thinned([(row["step"], row[metric]) for row in rows if row.get(metric) is not None])
        axes.plot(steps, values, color=colour, linewidth=1.5, marker="o" if len(steps) < 30 else "", markersize=3)
    for step, colour in resumes:
        axes.axvline(step + 0.5, color=colour, linewidth=1, linestyle=":", gid="resume")
    return _as_svg(axes)


def _stacked_bars(rows: Rows, names: Sequence[str]) -> str:
    axes = _axes((9, 2.6))
    layers = [_thinned([(row["step"], row.get(name) or 0) for row in rows]) for name in names]
    steps = layers[0][0]
    floor = [0.0] * len(layers[0][0])
    width = 0.8 if len(steps) < 2 else (steps[-1] - steps[0]) / (len(steps) - 1) * (0.8 if len(steps) < 60 else 1)
    for index, (_, values) in enumerate(layers):
        axes.bar(steps, values, width, floor, color=COLOURS[index % len(COLOURS)])
        floor = [below + value for below, value in zip(floor, values, strict=True)]
    axes.set_ylabel("seconds")
    return _as_svg(axes)


def _as_svg(axes: Any) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "megaflow"}):
        axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _axes(size: tuple[float, float]) -> Any:
    axes = Figure(size, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.set(xlabel="step", axisbelow=True)
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.grid(axis="y", color="#e6e6e6")
    return axes


def _thinned(points: list[tuple[int, float]]) -> tuple[list[float], list[float]]:
    """Return a curve's steps and values. In a long run, each is the mean of several consecutive steps."""
    size = -(-len(points) // _MOST_POINTS) or 1
    runs = [points[first : first + size] for first in range(0, len(points), size)]
    steps, values = ([sum(point[axis] for point in run) / len(run) for run in runs] for axis in (0, 1))
    return steps, values


@dataclass(frozen=True)
class LoggedRun:
    name: str
    colour: str
    folder: Path
    rows: list[dict[str, Any]]
    resumed_after: list[int]  # the steps of the checkpoints that it went on from
    config_text: str

    @cached_property
    def metric_names(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name, value in row.items() if value is not None))

    @cached_property
    def timed_rows(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if row.get("timing_s/step")]

    def latest(self) -> dict[str, float]:
        return {name: value for row in self.rows for name, value in row.items() if value is not None}

    def settings(self) -> dict[str, Any]:
        """Return the values of the saved config, by their dotted keys."""
        try:
            return saved_values(self.config_text)
        except yaml.YAMLError:
            raise UserError(f"{self.folder / CONFIG_FILE} is not the YAML that megaflow wrote; mend it") from None

    def samples(self, name: str) -> list[dict[str, Any]]:
        path = self.folder / "samples" / f"{name}.jsonl"
        # Split at line feeds alone: model text may hold other line separators. A live run's last line may be partial.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            records = [json.loads(line) for line in lines]
            if all(isinstance(record, dict) and "step" in record for record in records):
                return records
        except ValueError:
            pass
        raise UserError(f"{path} has a line that megaflow did not write; mend or remove it")


def read_runs(folders: Sequence[Path]) -> list[LoggedRun]:
    """Read each folder once, however often it is named. A run is called by the part of its path that is its own."""
    for folder in folders:
        if not (folder / METRICS_FILE).is_file():
            has_started = (folder / CONFIG_FILE).exists()
            reason = "has logged no step yet" if has_started else f"is not a run folder: it has no {METRICS_FILE}"
            raise UserError(f"{folder} {reason}")
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    if len(paths) > len(COLOURS):
        raise UserError(f"a report compares at most {len(COLOURS)} runs, and these are {len(paths)}")
    common = os.path.commonpath([path.parent for path in paths]) if len(paths) > 1 else paths[0].parent.parent
    runs = []
    for path, colour in zip(paths, COLOURS, strict=False):
        config = path / CONFIG_FILE
        text = config.read_text(encoding="utf-8") if config.exists() else ""
        name = os.path.relpath(path, common)
        runs.append(LoggedRun(name, colour, path, logged_rows(path), resumed_steps(path), text))
    return runs


def report(*folders: Path) -> str:
    """Return the HTML page of one run folder, or the comparison of several."""
    runs = read_runs(folders)
    latest = [run.latest() for run in runs]
    phases = _phase_names(runs)
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True).from_string(template)
    return page.render(
        runs=[_overview(run, phases) for run in runs],
        differences=_differences(runs) if len(runs) > 1 else {},
        curves=list(_compared_curves(runs) if len(runs) > 1 else _curves(runs[0])),
        undrawn=[metric for _, metrics in _metrics_by_title(runs) for metric in metrics[_MOST_METRICS:]],
        latest={name: [values.get(name) for values in latest] for name in sorted(set().union(*latest))},
    )


def _overview(run: LoggedRun, phases: list[str]) -> dict[str, Any]:
    return {
        "name": run.name,
        "colour": run.colour,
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
            legend = list(zip(together, COLOURS, strict=False))
            lines = [(run.rows, metric, colour) for metric, colour in legend]
            yield {"title": title, "legend": legend, "svg": _line_chart(lines, resumes)}


def _compared_curves(runs: Sequence[LoggedRun]) -> Iterator[dict[str, Any]]:
    """Yield a chart for each metric, with a colour for each run that has it."""
    for title, metrics in *_metrics_by_title(runs), ("Seconds a step", ["timing_s/step"]):
        for metric in metrics[:_MOST_METRICS]:
            shown = [run for run in runs if metric in run.metric_names]
            lines = [(run.rows, metric, run.colour) for run in shown]
            resumes = [(step, run.colour) for run in shown for step in run.resumed_after]
            legend = [(run.name, run.colour) for run in shown]
            if shown:
                yield {"title": title, "metric": metric, "legend": legend, "svg": _line_chart(lines, resumes)}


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
        (f"{name.removeprefix('timing_s/')} {means[name]:.2f} s", COLOURS[index % len(COLOURS)])
        for index, name in enumerate(phases)
        if name in run.metric_names
    ]
    return {"legend": legend, "svg": _stacked_bars(steps, phases)}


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
