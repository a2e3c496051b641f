"""Test and measure megaflow on this machine's GPUs. The parts run in the order of their priority.

The exit status is 0 if all chosen parts have passed, 1 if one has failed, and 3 if the rest only lacked time.
"""

import argparse
import fcntl
import importlib.metadata
import math
import os
import subprocess
import sys
import time
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import psutil

from gpu_box import ROOT
from gpu_box.results import Results
from gpu_box.schedule import Part, Schedule
from megaflow.tracking.gpus import Survey, survey_gpus

_CORES_A_JOB = 4
_HOST_BYTES_A_JOB = 16 * 2**30
_CARD_BYTES_A_JOB = 16 * 2**30
_PATIENT_TRIES = 2  # a part that has run out of time so often goes last, so that it cannot hold up the others for ever


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError(f"{text} should be more than 0")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("launch/gpu.sh", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="names, or patterns such as 'family-*' (default: all)")
    parser.add_argument("--list", action="store_true", help="print the parts and what they do, and run none")
    parser.add_argument("--minutes", type=_positive, default=math.inf, help="stop after so long (default: no limit)")
    parser.add_argument("--part-minutes", type=_positive, default=30, help="a part fails after so long (default: 30)")
    parser.add_argument(
        "--results",
        type=Path,
        metavar="FOLDER",
        help="write here, and leave out the parts that have passed or failed here (default: a new folder in runs/gpu)",
    )
    parser.add_argument("--retry", action="store_true", help="also run the parts that have failed in that folder")
    parser.add_argument("--jobs", type=int, help="untimed parts at once (default: by the cores and the memory)")
    parser.add_argument("--small", action="store_true", help="the least work that tries each part, for the null GPU")
    return parser


def chosen_parts(parts: list[Part], patterns: list[str]) -> list[Part]:
    for pattern in patterns:
        if not any(fnmatchcase(part.name, pattern) for part in parts):
            raise ValueError(f"no part is called {pattern}; --list names them")
    return [part for part in parts if any(fnmatchcase(part.name, pattern) for pattern in patterns or ["*"])]


def parts_to_run(parts: list[Part], results: Results, retries: bool) -> list[Part]:
    settled = {"passed"} if retries else {"passed", "failed"}
    left = [part for part in parts if results.state(part.name) not in settled]
    return sorted(left, key=lambda part: results.tries(part.name) // _PATIENT_TRIES)


def exit_status(states: Counter[str]) -> int:
    if states["failed"]:
        return 1
    return 0 if states["passed"] == states.total() else 3


def _default_jobs(survey: Survey) -> int:
    by_cores = len(os.sched_getaffinity(0)) // _CORES_A_JOB
    by_host = psutil.virtual_memory().total // _HOST_BYTES_A_JOB
    return max(min(by_cores, by_host, survey.cards[0].total // _CARD_BYTES_A_JOB), 1)


def _setting(survey: Survey) -> str:
    """Say in one line what the results are of."""
    words = [f"{len(survey.cards)} x {survey.cards[0].name}", f"driver {survey.driver}"]
    if "NULL_GPU_MODE" in os.environ:
        words[0] += " (the null GPU)"
    words.append(f"{len(os.sched_getaffinity(0))} cores")
    words += [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "megatron-core", "sglang")]
    if (ROOT / ".git").exists():
        words.append("commit " + subprocess.getoutput("git describe --always --dirty"))
    return ", ".join(words)


def main() -> int:
    began = time.monotonic()
    parser = _parser()
    arguments = parser.parse_intermixed_args()
    if arguments.jobs is not None and arguments.jobs < 1:
        parser.error("--jobs should be at least 1")
    folder = (arguments.results or Path("runs/gpu", time.strftime("%Y-%m-%d_%H-%M-%S"))).absolute()
    os.chdir(ROOT)

    from gpu_box.parts import all_parts  # takes seconds, which --help should not

    try:
        parts = chosen_parts(all_parts(arguments.small), arguments.parts)
        results = Results(folder, arguments.small)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if arguments.list:
        width = max(len(part.name) for part in parts)
        for part in parts:
            state = f"{results.state(part.name):<12}" if arguments.results else ""
            print(f"{state}{part.name:<{width}}  {'alone ' if part.is_timed else 'shared'}  {part.about}")
        return 0

    survey = survey_gpus()
    if not survey.cards:
        parser.error(f"there is no GPU here ({survey.absence}); try launch/null-gpu.sh launch/gpu.sh --small")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        parser.error(f"another command is writing to {folder}")
    except OSError as error:
        parser.error(f"cannot write to {folder}: {error.strerror}")
    setting = _setting(survey)
    jobs = arguments.jobs or _default_jobs(survey)
    print(f"{setting}\nUp to {jobs} part(s) at once. The results and logs go to {folder}", flush=True)
    seconds = arguments.minutes * 60 - (time.monotonic() - began)
    schedule = Schedule(results, jobs, seconds, arguments.part_minutes * 60, setting)
    schedule.run(parts_to_run(parts, results, arguments.retry))

    states = Counter(results.state(part.name) for part in parts)
    print(", ".join(f"{count} {state}" for state, count in states.items()))
    for part in parts:
        if results.state(part.name) == "failed":
            print(f"{part.name} failed: {results.log(part.name)}")
    if states["unfinished"] or states["not run"]:
        print(f"To go on, run the command again with --results {folder}")
    return 128 + schedule.signal if schedule.signal else exit_status(states)


if __name__ == "__main__":
    sys.exit(main())
