"""Rows from reasoning-gym's generators, which a data key names as `reasoning_gym:TASK?option=value&...`."""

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
    import reasoning_gym

    task, _, query = pattern.removeprefix(_PREFIX).partition("?")
    if task not in reasoning_gym.factory.DATASETS or task == "composite":
        tasks = ", ".join(sorted(set(reasoning_gym.factory.DATASETS) - {"composite"}))
        raise UserError(f"{key}: {task!r} is not one of reasoning-gym's tasks, which are {tasks}")
    options = {"seed": 0 if key == "data.train_files" else _HELD_OUT_SEED} | _options(key, query)
    try:
        problems = reasoning_gym.create_dataset(task, **options)
        if len(problems) > _MOST_ROWS:
            raise ValueError(f"size is over the limit of {_MOST_ROWS}")
        for number, entry in enumerate(problems):
            with np.printoptions(legacy="1.25"):  # NumPy's scalars are then written as Python's
                truth = repr({"answer": entry["answer"], "task": task, "options": options, "entry": entry})
            columns = {
                "prompt": [{"role": "user", "content": f"{entry['question'].rstrip()}\n\n{_INSTRUCTION}"}],
                "data_source": f"reasoning_gym/{task}",
                "reward_model": {"ground_truth": truth},
            }
            yield f"{_PREFIX}{task}, problem {number}", columns
    except Exception as error:  # each generator checks its options in a way of its own
        raise UserError(f"{key}: {pattern} cannot be generated: {type(error).__name__}: {error}") from None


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
