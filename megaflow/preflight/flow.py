"""A flow is a driver program, together with what has to be known of it before it starts."""

import importlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.roles.specs import RoleSpec, scoring_model
from megaflow.user_code import choose

type Data = Literal["prompts", "conversations", "pairs", "labelled"]
type Roles = Sequence[RoleSpec] | Callable[[Config], Sequence[RoleSpec]]

BUILT_IN = ("rl", "sft", "reward_model", "dpo", "kto", "safe_rlhf", "rest")


@dataclass(frozen=True)
class Flow:
    program: Callable[[Any], None]
    roles: Roles
    data: Data
    faults: Callable[[Config], Iterable[str]]
    scores: Sequence[str]  # the config's sections by which it scores responses

    def __call__(self, run: Any) -> None:
        self.program(run)

    def roles_for(self, config: Config) -> dict[str, RoleSpec]:
        specs = list(self.roles(config) if callable(self.roles) else self.roles)
        specs += [scoring_model(section) for section in self.scores if getattr(config, section).reward_model.enable]
        if not all(isinstance(spec, RoleSpec) for spec in specs) or len(roles := {s.name: s for s in specs}) < len(
            specs
        ):
            raise UserError(f"flow={config.flow} should list its roles as ACTOR, ROLLOUT and the like, each name once")
        if "actor" not in roles:
            raise UserError(f"flow={config.flow} should have ACTOR among its roles")
        if "rollout" in roles and self.data != "prompts":
            raise UserError(f"flow={config.flow} has ROLLOUT among its roles, so its data should be 'prompts'")
        return roles


def flow(
    roles: Roles,
    data: Data = "prompts",
    faults: Callable[[Config], Iterable[str]] = lambda config: (),
    scores: Sequence[str] | None = None,
) -> Callable[[Callable[[Any], None]], Flow]:
    if data not in Data.__value__.__args__:
        raise ValueError(f"data={data!r} should be one of {', '.join(Data.__value__.__args__)}")
    scores = (("reward",) if data == "prompts" else ()) if scores is None else scores
    return lambda program: Flow(program, roles, data, faults, scores)


def load_flow(config: Config) -> Flow:
    """A user's function that declares nothing gets the roles of `rl`."""
    found = choose("flow", config.flow, {name: name for name in BUILT_IN})
    if isinstance(found, str):
        return _built_in(found)
    return found if isinstance(found, Flow) else flow(_built_in("rl").roles)(found)


def _built_in(name: str) -> Flow:
    return getattr(importlib.import_module(f"megaflow.flows.{name}"), name)
