"""What a person watching the run sees: plain lines, which read as well in a Slurm log as in a terminal."""

import fnmatch
import re
import sys
import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

_COLUMNS = {
    "critic/score/mean": "reward {:.3f}",
    "cost/score/mean": "cost {:.3f}",
    "*/lambda": "lambda {:.3g}",
    "train/loss": "loss {:.4g}",
    "train/accuracy": "accuracy {:.3f}",
    "train/grad_norm": "grad {:.3g}",
    "distillation/loss": "divergence {:.3g}",
    "response_length/mean": "length {:.1f}",
    "actor/entropy": "entropy {:.3f}",
    "actor/grad_norm": "grad {:.3g}",
    "critic/vf_loss": "value loss {:.3g}",
    "training/rollout_logprob_gap": "gap {:.0e}",
}
_SHOWN_ANSWERS = 5
_SHOWN_CHARACTERS = 60
_PROGRESS_EVERY_S = 5
_LINE_BREAKS = {ord(each): ascii(each)[1:-1] for each in "\n\u2028\u2029"}
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that text from a file or a model cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def say(line: str) -> None:
    """Print one line. A line break in it, as in a data source's name, is escaped, so that it cannot forge another."""
    print(printable(line).translate(_LINE_BREAKS), flush=True)


def notice(text: str) -> None:
    """Print a note. Its further lines are indented, so that none passes for a line of its own."""
    print("note: " + printable(text).replace("\n", "\n  "), file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes = int(seconds // 60)
    hours = int(seconds // 3600)
    return f"{hours} h {minutes % 60} min" if hours else f"{minutes} min {int(seconds % 60)} s"


class Progress:
    """A line on stderr every few seconds, and one at the end."""

    def __init__(self, verb: str, total: int, done: int = 0) -> None:
        self._verb = verb
        self._total = total
        self._done = done
        self._done_before = done
        self._began = self._shown = time.monotonic()

    def add(self, rows: int) -> None:
        self._done += rows
        now = time.monotonic()
        if rows and (self._done == self._total or now - self._shown > _PROGRESS_EVERY_S):
            self._shown = now
            taken = now - self._began
            left = taken * (self._total - self._done) / (self._done - self._done_before)
            parts = [f"{self._verb} {self._done}/{self._total} rows", duration(taken)]
            print(*parts, *[f"{duration(left)} left"] if left else [], sep=" | ", file=sys.stderr, flush=True)


class Console:
    def __init__(self, total_steps: int) -> None:
        self._total = total_steps
        self._durations: list[float] = []
        self._first_scores: dict[str, float] = {}

    def resume(self, history: list[dict[str, Any]]) -> None:
        """Take each validation metric's first value from the rows that were logged before this start."""
        self._first_scores = {name: value for row in history[::-1] for name, value in row.items() if value is not None}

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._durations = [*self._durations[-9:], metrics["timing_s/step"]]
        parts = [f"step {step:>{len(str(self._total))}}/{self._total}"]
        parts += [
            form.format(metrics[name])
            for pattern, form in _COLUMNS.items()
            for name in fnmatch.filter(metrics, pattern)
        ]
        parts.append(duration(metrics["timing_s/step"]))
        if step < self._total:
            parts.append(f"{duration(fmean(self._durations) * (self._total - step))} left")
        say(" | ".join(parts))

    def validation(self, step: int, metrics: Mapping[str, float], samples: list[dict[str, Any]]) -> None:
        say("validation before training:" if step == 0 else f"validation after step {step}:")
        for name, value in metrics.items():
            if name.startswith(("val-core/", "val/")):
                change = f" (from {self._first_scores[name]:.3f})" if name in self._first_scores else ""
                say(f"  {name.partition('/')[2]} = {value:.3f}{change}")
                self._first_scores.setdefault(name, value)
        for sample in samples[:: max(len(samples) // _SHOWN_ANSWERS, 1)][:_SHOWN_ANSWERS]:
            # As a repr, so that a model's control characters cannot drive the terminal.
            question = _shortened(sample["question"])
            answer = _shortened(sample["output"])
            say(f"    {question!r} -> {answer!r}  score {sample['score']:g}")


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
