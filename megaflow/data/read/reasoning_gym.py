"""Rows from reasoning-gym's generators, which a data key names as `reasoning_gym:TASK?option=value&...`."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import yaml

from megaflow.errors import UserError

_PREFIX = "reasoning_gym:"
_INSTRUCTION = "Write your final answer, and nothing else, between <answer> and </answer>."
_MOST_ROWS = 10_000_000
# A task's problem number n is made from its seed plus n, so two seeds that are close give the same problems.
_HELD_OUT_SEED = 1 << 30


def names_task(pattern: Any) -> bool:
    return isinstance(pattern, str) and pattern.startswith(_PREFIX)


def tasks_among(patterns: Any) -> list[str]:
    return list(filter(names_task, patterns if isinstance(patterns, list) else [patterns]))


def generated_rows(key: str, pattern: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's origin and columns. Its ground truth has all that the task's scorer needs.

    That is a Python literal and not JSON, since some scorers tell a tuple from a list.
    """
    if find_spec("reasoning_gym") is None:
        raise UserError(f"{key}: {pattern} needs the extra: pip install 'megaflow[reasoning-gym]'")
    task, _, query = pattern.removeprefix(_PREFIX).partition("?")
    options = {"seed": 0 if key == "data.train_files" else _HELD_OUT_SEED} | _options(key, query)
    # Some generators go through sets, so their problems would differ from one process to the next.
    command = [sys.executable, "-P", "-m", __name__, task, yaml.safe_dump(options, sort_keys=False)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONHASHSEED": "0"}) as child:
        assert child.stdout
        try:
            for number, line in enumerate(child.stdout):
                problem = json.loads(line)
                if "fault" in problem:
                    raise UserError(f"{key}: {pattern} cannot be generated: {problem['fault']}")
                columns = {
                    "prompt": [{"role": "user", "content": f"{problem['question'].rstrip()}\n\n{_INSTRUCTION}"}],
                    "data_source": f"reasoning_gym/{task}",
                    "reward_model": {"ground_truth": problem["truth"]},
                }
                yield f"{_PREFIX}{task}, problem {number}", columns
            if child.wait():
                raise UserError(f"{key}: the generator of {pattern} ended with status {child.returncode}")
        finally:
            child.kill()


def _problems(task: str, options: dict[str, Any]) -> Iterator[dict[str, str]]:
    import reasoning_gym

    tasks = sorted(set(reasoning_gym.factory.DATASETS) - {"composite"})
    if task not in tasks:
        yield {"fault": f"{task!r} is not one of reasoning-gym's tasks, which are {', '.join(tasks)}"}
        return
    try:
        problems = reasoning_gym.create_dataset(task, **options)
        if len(problems) > _MOST_ROWS:
            raise ValueError(f"size is over the limit of {_MOST_ROWS}")
        for entry in problems:
            with np.printoptions(legacy="1.25"):  # NumPy's scalars are then written as Python's
                truth = repr({"answer": entry["answer"], "task": task, "options": options, "entry": entry})
            yield {"question": entry["question"], "truth": truth}
    except Exception as error:  # each generator checks its options in a way of its own
        yield {"fault": f"{type(error).__name__}: {error}"}


def _options(key: str, query: str) -> dict[str, Any]:
    options = {}
    for setting in filter(None, query.split("&")):
        name, _, text = setting.partition("=")
        try:
            value = yaml.safe_load(text)
        except yaml.YAMLError:
            value = text  # such as a lone *
        if value is None:
            raise UserError(f"{key}: the option {setting!r} of a reasoning-gym task should be name=value")
        options[name] = value
    return options


if __name__ == "__main__":
    lines = sys.stdout
    sys.stdout = sys.stderr  # a generator may print
    lines.writelines(json.dumps(problem) + "\n" for problem in _problems(sys.argv[1], yaml.safe_load(sys.argv[2])))
    lines.flush()
