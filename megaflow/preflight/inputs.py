"""A run's data, read and checked, and the rules that will score it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megaflow.config.schema import Config, value_of
from megaflow.config.schema.roles import ScoreConfig
from megaflow.data.examples import ClassifierInput, Examples, load_examples
from megaflow.data.files import RowLimit
from megaflow.data.order import source_weights, weight_faults
from megaflow.data.prompts import Prompts, load_prompts
from megaflow.errors import UserError, refuse
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.preflight.distillation import check_teachers_rows
from megaflow.preflight.flow import Flow
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.load import load_reward
from megaflow.tracking.console import notice
from megaflow.user_code import UserFile


@dataclass(frozen=True)
class Inputs:
    train: Prompts | Examples
    validation: Prompts | Examples | None
    supervised: Examples | None  # of the flow's `examples_key`

    @property
    def is_templated(self) -> bool:
        return any(rows.findings.templated for rows in (self.train, self.validation, self.supervised) if rows)

    def notes(self, examples_key: str | None) -> list[str]:
        """Return what loading noticed, each line under the key that names the files."""
        loaded = {"data.train_files": self.train, "data.val_files": self.validation, examples_key: self.supervised}
        return [line for key, rows in loaded.items() if key and rows for line in rows.findings.lines(key)]

    def longest(self, config: Config) -> int:
        """Return the most tokens of any prompt with its response."""
        loaded = [rows for rows in (self.train, self.validation, self.supervised) if rows]
        to_sample = config.data.max_response_length
        context = config.rollout.max_model_len if config.rollout.has_agents else None
        return max(
            (context or rows.longest + to_sample) if isinstance(rows, Prompts) else rows.longest for rows in loaded
        )

    @property
    def prompts(self) -> list[Prompts]:
        return [rows for rows in (self.train, self.validation) if isinstance(rows, Prompts)]


def rule_weight(keys: ScoreConfig) -> float:
    """Beside a model, a rule counts only if it is asked for: the choice by data source is not."""
    if not keys.reward_model.enable:
        return 1.0
    is_named = keys.scorer or keys.custom_reward_function.path or keys.reward_manager.module.path
    return float(bool(is_named)) if keys.reward_model.rule_weight is None else keys.reward_model.rule_weight


def load_rules(config: Config, flow: Flow, reward: UserFile | None = None) -> dict[str, RewardFunction]:
    """Return the rule of each section that has one. A given `reward` is the function of the section of that name."""
    sections = [section for section in flow.scores if rule_weight(getattr(config, section))]
    if reward and "reward" not in sections:
        raise UserError(f"a reward function is given, but this run of flow={config.flow} would not call it")
    return {section: load_reward(config, section, reward if section == "reward" else None) for section in sections}


def load_inputs(
    config: Config, flow: Flow, actor: Model, renderer: Renderer, rules: Mapping[str, RewardFunction]
) -> Inputs:
    data = config.data

    def limit_of(key: str) -> RowLimit:
        most = {"data.train_files": data.train_max_samples, "data.val_files": data.val_max_samples}.get(key, -1)
        return RowLimit(most, config.trainer.seed if data.shuffle else None)

    def prompts(key: str, files: Any) -> Prompts:
        rows = load_prompts(key, files, renderer, data, limit_of(key))
        for line in rows.notices(key):
            notice(line)
        rows.check_tokens(actor.spec.vocab)
        for rule in rules.values():
            rule.check(rows)
        if config.rollout.has_agents or any(rule.manager_source for rule in rules.values()):  # they get every column
            rows.findings.unread_columns.clear()
        return rows

    def examples(key: str, files: Any, kind: str = flow.data) -> Examples:
        classifier = ClassifierInput(actor.pad_token) if actor.spec.head == "value" else None
        teacher_column = config.distillation.teacher_key if len(config.distillation.teacher_names) > 1 else None
        rows = load_examples(key, files, kind, renderer, data, classifier, teacher_column, limit_of(key))
        for line in rows.notices(key, data.max_length):
            notice(line)
        rows.check_tokens(actor.spec.vocab)
        return rows

    load = prompts if flow.data == "prompts" else examples
    example_files = value_of(config, flow.examples_key) if flow.examples_key else None
    inputs = Inputs(
        load("data.train_files", data.train_files),
        load("data.val_files", data.val_files) if data.val_files else None,
        examples(flow.examples_key, example_files, "conversations") if flow.examples_key and example_files else None,
    )
    check_teachers_rows(config, inputs.train)
    if data.source_weights:
        refuse(weight_faults(source_weights(data), inputs.train.sources))
    if isinstance(inputs.validation, Examples):  # sampled responses are validated by their rewards alone
        check_teachers_rows(config, inputs.validation)
    for rows, kind in (inputs.train, "training"), (inputs.supervised, "supervised"):
        if rows and len(rows) < data.train_batch_size:
            raise UserError(f"data.train_batch_size={data.train_batch_size} is over the {len(rows)} {kind} rows")
    return inputs
