"""Load a run's data, rewards and agents, and check that its longest sequence fits each model and micro-batch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megaflow.agents.files import AgentFiles
from megaflow.agents.loops import AgentFindings, AgentSetup, check_agents
from megaflow.config.schema import Config, value_of
from megaflow.config.schema.megatron import DEFAULT_MAX_TOKENS
from megaflow.data.examples import ClassifierInput, Examples, load_examples
from megaflow.data.files import RowLimit
from megaflow.data.order import source_weights, weight_faults
from megaflow.data.prompts import Prompts, load_prompts
from megaflow.errors import UserError, refuse
from megaflow.models.chat.renderer import Renderer
from megaflow.models.hub import Model
from megaflow.models.spec import ModelSpec
from megaflow.models.tokenizer import stop_tokens
from megaflow.preflight.distillation import check_teachers_rows
from megaflow.preflight.flow import BUILT_IN, Flow
from megaflow.rewards.function import RewardFunction
from megaflow.rewards.load import load_reward
from megaflow.roles.specs import ACTOR, FrozenModel, RoleSpec, ScoringModel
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


def load_rules(config: Config, flow: Flow, reward: UserFile | None = None) -> dict[str, RewardFunction]:
    """Return the rule of each section that has one. A given `reward` is the function of the section of that name."""
    sections = [section for section in flow.scores if getattr(config, section).rule_weight]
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


def training_limits(config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec]) -> list[int]:
    """Return the lengths that no row of a run may pass: each model's context, and each micro-batch's budget."""
    limits = [config.old_policy_max_tokens * config.actor.megatron.context_parallel_size]
    for name, role in roles.items():
        if isinstance(role, FrozenModel) and not isinstance(role, ScoringModel):
            spec = specs[name]
            limits += [role.longest_sequence(config), spec.max_length]
    return limits


def context_of(config: Config, longest_prompt: int, limits: Iterable[int]) -> int:
    """Return the context of an agent's calls. Unless it is set, it has room for the prompt and the episode's budget."""
    data = config.data
    roomy = min(data.max_prompt_length + data.max_response_length, *limits)
    return config.rollout.max_model_len or max(roomy, longest_prompt + data.max_response_length)


def load_agents(
    config: Config, model: Model, tokenizer: Any, context: int, data: Sequence[Prompts]
) -> tuple[AgentSetup, AgentFindings]:
    setup = AgentSetup(config, tokenizer, stop_tokens(model, tokenizer), model.spec.vocab, context, AgentFiles())
    found = check_agents(setup, data)
    setup.files = found.files
    return setup, found


def tokens_held_whole(config: Config, inputs: Inputs | None, longest: int) -> int:
    """Return the most tokens that cannot be dealt to different micro-batches."""
    if inputs and isinstance(inputs.train, Examples):
        sets = [rows for rows in (inputs.train, inputs.validation) if isinstance(rows, Examples)]
        longest = max(longest, *(rows.largest_unit(config.model.share_prompts) for rows in sets))
    if config.flow not in BUILT_IN:  # it may make longer rows than its data has
        return max(longest, DEFAULT_MAX_TOKENS)
    return longest


def length_faults(
    config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec], inputs: Inputs
) -> Iterator[str]:
    length = inputs.longest(config)
    sampled = config.data.max_response_length
    sequence = f"the longest example has {length} tokens"
    if inputs.prompts and not (inputs.supervised and inputs.supervised.longest == length):
        prompt = length - sampled
        sequence = f"the longest prompt ({prompt} tokens) and data.max_response_length={sampled} make {length} tokens"
        if config.rollout.has_agents and config.rollout.max_model_len == length:
            sequence = f"an agent's context (rollout.max_model_len, or the prompt and the response) has {length} tokens"
    yield from sequence_faults(config, roles, specs, length, sequence)

    actor = config.actor
    if isinstance(inputs.train, Examples) and inputs.train.rows[0].is_pair:
        cp = actor.megatron.context_parallel_size
        pair = inputs.train.largest_unit(config.model.share_prompts)
        if length <= ACTOR.longest_sequence(config) < pair:
            budget = _budget_words(ACTOR.budget_key, ACTOR.max_tokens(config), cp)
            yield f"the largest pair has {pair} tokens, over {budget}; a micro-batch must hold a whole pair"
        if actor.ppo_micro_batch_size_per_gpu == 1:
            yield "actor.ppo_micro_batch_size_per_gpu counts responses, so for pairs it should be at least 2"


def sequence_faults(
    config: Config, roles: Mapping[str, RoleSpec], specs: Mapping[str, ModelSpec], length: int, sequence: str
) -> Iterator[str]:
    """Yield each context or micro-batch that `length` exceeds. `sequence` says where that length comes from.

    A scoring model is left out, since it cuts what it reads to fit.
    """
    actor_cp = config.actor.megatron.context_parallel_size
    budgets = {}
    if "rollout" in roles or config.trainer.rollouts_from:
        budgets["rollout.log_prob_max_token_len_per_gpu"] = config.old_policy_max_tokens, actor_cp
    for name, role in roles.items():
        if isinstance(role, FrozenModel) and not isinstance(role, ScoringModel):
            spec = specs[name]
            budgets[role.budget_key] = role.max_tokens(config), role.megatron(config).context_parallel_size
            if length > spec.max_length:
                yield f"{sequence}, over the model's context of {spec.max_length}"
    for key, (budget, cp) in budgets.items():
        is_like_the_actors = budget == ACTOR.max_tokens(config) and cp == actor_cp
        is_inherited = is_like_the_actors and not key.startswith("actor.")
        if length > budget * cp and not is_inherited:
            limit = _budget_words(key, budget, cp)
            yield f"{sequence}, over {limit}; a micro-batch must hold at least one whole sequence"


def _budget_words(key: str, budget: int, cp: int) -> str:
    return f"{key}={budget}" if cp == 1 else f"{key}={budget} x CP {cp}"
