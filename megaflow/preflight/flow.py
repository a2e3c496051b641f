"""A flow is a driver program, together with what has to be known of it before it starts."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from megaflow.config.schema import BUILT_IN_ROLES, SCORE_SECTIONS, Config
from megaflow.config.schema.distillation import DEFAULT_TEACHER
from megaflow.errors import UserError, refuse
from megaflow.models.spec import Head
from megaflow.roles.specs import JUDGE, REFERENCE, Engines, FrozenModel, RoleSpec, Teacher, TrainedModel, scoring_model
from megaflow.user_code import choose

type Data = Literal["prompts", "conversations", "pairs", "labelled"]
type Roles = Sequence[RoleSpec] | Callable[[Config], Sequence[RoleSpec]]

# Each file in `flows/` defines the flow of its own name.
BUILT_IN = tuple(module.name for module in pkgutil.iter_modules([str(Path(__file__).parents[1] / "flows")]))


@dataclass(frozen=True)
class Flow:
    program: Callable[[Any], None]
    roles: Roles
    data: Data
    faults: Callable[[Config], Iterable[str]]
    scores: Sequence[str]  # the config's sections by which it scores responses
    examples_key: str | None  # the key that names files of supervised examples, beside the training data
    uses_policy_loss: bool

    def __call__(self, run: Any) -> None:
        self.program(run)

    def uses_base_as_reference(self, config: Config) -> bool:
        """Say whether the actor stands in for the reference, with its adapters off."""
        declared = self._declared(config)
        models = [spec for spec in declared if isinstance(spec, FrozenModel)]
        has_language_head = any(spec.name == "actor" and spec.head == "language" for spec in models)
        return config.model.lora.is_on and REFERENCE in declared and has_language_head

    def samples(self, config: Config) -> bool:
        return any(isinstance(spec, Engines) for spec in self._declared(config))

    def roles_for(self, config: Config) -> dict[str, RoleSpec]:
        """Return the roles that need workers: the flow's own, and those that the config adds to any flow."""
        declared = self._declared(config)
        roles = {spec.name: spec for spec in declared if isinstance(spec, RoleSpec)}
        if len(roles) < len(declared):
            raise UserError(f"flow={config.flow} should list its roles as ACTOR, ROLLOUT and the like, each name once")
        refuse(f"flow={config.flow} {fault}" for fault in self._role_faults(roles))
        scorers = [scoring_model(section) for section in self.scores if getattr(config, section).reward_model.enable]
        if self.uses_base_as_reference(config):
            del roles[REFERENCE.name]
        if config.trainer.rollouts_from:
            roles.pop("rollout", None)
        added: list[RoleSpec] = [*scorers, *map(Teacher.named, config.distillation.teacher_names)]
        if config.judge.model_path and self.scores:
            if JUDGE.name in roles:
                raise UserError(
                    f"flow={config.flow} has a role named {JUDGE.name!r}, so judge.model_path cannot be set"
                )
            added.append(JUDGE)
        taken = {*roles, *SCORE_SECTIONS, *(name for name in BUILT_IN_ROLES if name != DEFAULT_TEACHER)}
        refuse(
            f"the teacher {name!r} has the name of another role; call it something else in distillation.teacher_models"
            for name in config.distillation.teacher_names
            if name in taken
        )
        return roles | {spec.name: spec for spec in added}

    def _declared(self, config: Config) -> list[RoleSpec]:
        return list(self.roles(config) if callable(self.roles) else self.roles)

    def _role_faults(self, roles: dict[str, RoleSpec]) -> Iterator[str]:
        if not isinstance(roles.get("actor"), TrainedModel):
            yield "should have ACTOR among its roles"
        if "rollout" in roles and self.data != "prompts":
            yield "has ROLLOUT among its roles, so its data should be 'prompts'"
        taken = {name for section in self.scores for name in (section, scoring_model(section).name)}
        for name, spec in roles.items():
            if name in taken:
                yield f"has a role named {name!r}, which is the name of its scorer; give the role another name"
            if (name == "rollout") != isinstance(spec, Engines):
                yield f"has a role named {name!r}, but only ROLLOUT can be named 'rollout', and it has to be"
            if isinstance(spec, FrozenModel) and spec.head not in get_args(Head.__value__):
                yield f"gives {name!r} the head {spec.head!r}, which should be 'language' or 'value'"


def flow(
    roles: Roles,
    data: Data = "prompts",
    faults: Callable[[Config], Iterable[str]] = lambda config: (),
    scores: Sequence[str] | None = None,
    examples_key: str | None = None,
    uses_policy_loss: bool = True,
) -> Callable[[Callable[[Any], None]], Flow]:
    """Declare a driver program's roles and data. See `docs/extending.md`."""
    if data not in get_args(Data.__value__):
        raise ValueError(f"data={data!r} should be one of {', '.join(get_args(Data.__value__))}")
    samples = data == "prompts"
    if scores is None:
        scores = ("reward",) if samples else ()
    if not set(scores) <= set(SCORE_SECTIONS):
        raise ValueError(f"scores={scores!r} should list some of {', '.join(SCORE_SECTIONS)}")
    return lambda program: Flow(program, roles, data, faults, scores, examples_key, samples and uses_policy_loss)


def load_flow(config: Config) -> Flow:
    """Return the flow that the config names. A user's function that declares nothing gets the default flow's roles."""
    found = choose("flow", config.flow, {name: name for name in BUILT_IN})
    if isinstance(found, str):
        return _built_in(found)
    return found if isinstance(found, Flow) else flow(_built_in(Config().flow).roles)(found)


def _built_in(name: str) -> Flow:
    return getattr(importlib.import_module(f"megaflow.flows.{name}"), name)
