"""A run, live or finished, as one HTML page that loads nothing else."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib import resources
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from megaflow.errors import UserError
from megaflow.tracking import charts
from megaflow.tracking.console import duration, printable
from megaflow.tracking.folder import CONFIG_FILE, METRICS_FILE, logged_rows

_CURVES = {
    "Validation": "val-core/* val/loss val/accuracy",
    "Reward": "critic/score/mean",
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
    "Value loss": "*critic/vf_loss",
    "Gradient norm": "*/grad_norm",
    "Log-prob gap": "training/rollout_logprob_gap",
    "Tokens a second a device": "perf/throughput",
    "MFU": "perf/mfu/*",
    "GPU memory, GiB": "perf/gpu_memory_used_gb perf/max_memory_allocated_gb",
}
_SAMPLES = 12
_CHARACTERS = 40_000


def report(folder: Path) -> str:
    if not (folder / METRICS_FILE).is_file():
        reason = (
            "has logged no step yet"
            if (folder / CONFIG_FILE).exists()
            else f"is not a run folder: it has no {METRICS_FILE}"
        )
        raise UserError(f"{folder} {reason}")
    rows = logged_rows(folder)
    names = list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))
    steps = [row for row in rows if row.get("timing_s/step")]
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return (
        jinja2.Environment(autoescape=True)
        .from_string(template)
        .render(
            name="/".join(folder.resolve().parts[-2:]),
            step=rows[-1]["step"] if rows else 0,
            is_finished=(folder / "final").exists(),
            time=duration(sum(row["timing_s/step"] for row in steps)),
            curves=list(_curves(rows, names)),
            phases=_phases(steps, names),
            samples=list(_samples(folder / "samples")),
            latest={
                name: next(row[name] for row in reversed(rows) if row.get(name) is not None) for name in sorted(names)
            },
            config=(folder / CONFIG_FILE).read_text(encoding="utf-8") if (folder / CONFIG_FILE).exists() else "",
        )
    )


def _curves(rows: charts.Rows, names: list[str]) -> Iterator[dict[str, Any]]:
    for title, patterns in _CURVES.items():
        if chosen := [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns.split())]:
            legend = list(zip(chosen, charts.COLOURS, strict=False))
            yield {"title": title, "legend": legend, "svg": charts.svg(charts.curves(rows, chosen))}


def _phases(steps: charts.Rows, names: list[str]) -> dict[str, Any] | None:
    phases = [name for name in names if name.rpartition("/")[0] == "timing_s" and name != "timing_s/step"]
    if not steps or not phases:
        return None
    means = {name: fmean(row.get(name) or 0 for row in steps) for name in phases}
    phases.sort(key=lambda name: -means[name])
    legend = [
        (f"{name.removeprefix('timing_s/')} {means[name]:.2f} s", charts.COLOURS[index % len(charts.COLOURS)])
        for index, name in enumerate(phases)
    ]
    return {"legend": legend, "svg": charts.svg(charts.stack(steps, phases))}


def _samples(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the samples of the latest and the first validation, and of the latest step."""
    numbered = sorted((int(n), path) for path in folder.glob("val_*.jsonl") if (n := path.stem[4:]).isdecimal())
    files = {path: "Validation" for _, path in numbered[-1:] + numbered[:1]} | {
        folder / "train_latest.jsonl": "Training"
    }
    for path, kind in files.items():
        # Split at line feeds alone: model text may hold other line separators. A live run's last line may be partial.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            records = [json.loads(line) for line in lines[:: len(lines) // _SAMPLES or 1][:_SAMPLES]]
            rows = [[_text(record.get(name)) for name in ("question", "output", "gts", "score")] for record in records]
            yield from [{"title": f"{kind}, step {records[0]['step']}", "rows": rows}] if rows else []
        except (ValueError, KeyError, AttributeError):
            raise UserError(f"{path} has a line that megaflow did not write; mend or remove it") from None


def _text(value: Any) -> str:
    text = printable(f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value))
    return text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS // 2]}\n[...]\n{text[-_CHARACTERS // 2 :]}"
