"""The public surface as plain data. `python -m tests.surface.today > tests/surface/released.json` pins a release."""

import argparse
import enum
import inspect
import json

from megaflow import cli, extend
from megaflow.agents.chat import AgentModel
from megaflow.algorithms.aggregation import Aggregation
from megaflow.config.keys import KEYS, SOURCES
from megaflow.roles.actor_critic import Actor, Critic
from megaflow.roles.custom import CustomRole
from megaflow.roles.megatron import MegatronRole
from megaflow.roles.rollout import Rollout

# The methods that docs/extending.md and docs/agents.md name, by the class that a user's code meets.
METHODS = {
    extend.Batch: "join only select where by_episode",
    extend.Ragged: "like sum spread tolist",
    extend.Run: "steps log",
    extend.TokenRewards: "__call__",
    Actor: "old_log_probs update train evaluate log_probs",
    Critic: "update values",
    MegatronRole: "log_probs values",
    Rollout: "load_weights",
    CustomRole: "call",
    Aggregation: "loss",
    AgentModel: "chat reward_turn",
}


def is_unpinned(value):
    """Users call neither of these classes, and exceptions have no signature."""
    return value in (extend.Run, extend.Worker) or (isinstance(value, type) and issubclass(value, Exception))


def parameters(function):
    """Return each parameter as it would be declared, without its annotation."""
    declared = []
    for parameter in inspect.signature(function).parameters.values():
        default = "a function" if inspect.isfunction(parameter.default) else parameter.default
        declared.append(str(parameter.replace(annotation=parameter.empty, default=default)))
    return declared


def python_names():
    names = {}
    for name in extend.__all__:
        value = getattr(extend, name)
        if isinstance(value, enum.EnumType):
            names |= {f"{name}.{member.name}": [] for member in value}
        elif callable(value) and not is_unpinned(value):
            names[name] = parameters(value)
        else:
            names[name] = []
    for owner, methods in METHODS.items():
        names |= {f"{owner.__name__}.{method}": parameters(getattr(owner, method)) for method in methods.split()}
    return names


def flags():
    found = {}
    for command, parser in cli.add_commands(argparse.ArgumentParser()).items():
        for action in parser._actions[1:]:  # the first is --help
            for flag in action.option_strings or [action.metavar]:
                found[f"{command} {flag}"] = f"takes {action.nargs}, default {action.default}"
                found |= {f"{command} {flag} {choice}": "a choice" for choice in action.choices or ()}
    return found


def keys():
    found = {}
    for name, key in KEYS.items():
        found[name] = f"follows {SOURCES[name]}" if name in SOURCES else json.dumps(key.default)
        found |= {f"{name}={choice}": "a choice" for choice in key.rules.get("among", ())}
    return found


if __name__ == "__main__":
    names = {name: ", ".join(declared) for name, declared in python_names().items()}
    print(json.dumps({"python": names, "flags": flags(), "keys": keys()}, indent=1))
