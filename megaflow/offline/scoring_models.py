"""The models that `megaflow eval` may need: a judge for the reward function, and a reward model."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch

from megaflow.batch import Batch
from megaflow.cluster.group import WorkerSettings
from megaflow.cluster.pools import Pools
from megaflow.cluster.session import is_embedded
from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.config.schema.judge import JUDGE_ROLE
from megaflow.data.fields import prompt_of
from megaflow.data.files import Row
from megaflow.errors import UserError, refuse
from megaflow.models.tokenizer import load_tokenizer
from megaflow.preflight.decisions import max_logprob_gap
from megaflow.preflight.device import choose_device, choose_dtype
from megaflow.preflight.inputs import rule_weight
from megaflow.preflight.judge import judge_settings, load_judges_tokenizer, with_verls_judge
from megaflow.preflight.models import find_models
from megaflow.preflight.placement import Placement
from megaflow.rewards.verdicts import Verdict
from megaflow.roles.judge import Judge
from megaflow.roles.mixed_rewards import mixed_scores
from megaflow.roles.role import Deployment, Role, results
from megaflow.roles.scoring_model import Classifier
from megaflow.roles.specs import JUDGE, RoleSpec, scoring_model
from megaflow.tracking.console import say

_REWARD_MODEL = scoring_model("reward")


class ScoringModels:
    """Making one checks the models, before Ray starts. Both share all devices, and stay on them."""

    def __init__(self, config: Config) -> None:
        config = with_verls_judge(config)
        roles: dict[str, RoleSpec] = {JUDGE_ROLE: JUDGE} if config.judge.model_path else {}
        if config.reward.reward_model.enable:
            if not _REWARD_MODEL.path(config):
                raise UserError(f"{_REWARD_MODEL.path_key} is not set: give a Hugging Face name or folder")
            roles[_REWARD_MODEL.name] = _REWARD_MODEL
        device = choose_device(config, samples=JUDGE_ROLE in roles)
        decided = {
            "trainer.device": device,
            "model.dtype": choose_dtype(config, device),
            "placement.pools": {},  # a training recipe's pools are for roles that are not here
            "placement.roles": {},
            "judge.free_cache_engine": False,
            "reward.reward_model.megatron.param_offload": False,
            "reward.reward_model.rule_weight": rule_weight(config.reward),
            "reward.truncated_score": None,
        }
        self.config = config = with_values(config, decided)
        self._models = find_models(config, roles, needs_weights=True)
        self._placement = Placement.of(config, roles, torch.cuda.device_count() if device == "cuda" else 0)
        refuse(self._placement.faults(config, roles, {name: model.spec for name, model in self._models.items()}))
        self._tokenizers = {
            name: load_judges_tokenizer(config, model)
            if name == JUDGE_ROLE
            else load_tokenizer(model, _REWARD_MODEL.path_key, config.model.trust_remote_code)
            for name, model in self._models.items()
        }
        self.judge: Judge | None = None
        self._classifier: Classifier | None = None

    @property
    def has_rule(self) -> bool:
        return bool(self.config.reward.reward_model.rule_weight)

    @contextmanager
    def started(self, environment: dict[str, str]) -> Iterator[None]:
        config = self.config
        device = config.trainer.device
        say(f"starting the {' and the '.join(self._models)} on {'GPUs' if device == 'cuda' else 'the CPU'}")
        with ExitStack() as stack:
            logs = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="megaflow-eval-")))
            pools = stack.enter_context(closing(Pools(self._placement.pools, device, config.placement.timeout_s)))
            for model in () if is_embedded() else self._models.values():
                pools.require_model(model.folder)
            settings = WorkerSettings(device, environment, logs, config.trainer.call_timeout_s)
            roles = self._start(
                Deployment(pools, self._placement.pool_of_role, settings, getattr(torch, config.model.dtype)), stack
            )
            results([role.started for role in roles])
            yield
            results([role.stop() for role in roles])

    def _start(self, deployment: Deployment, stack: ExitStack) -> list[Role]:
        if model := self._models.get(_REWARD_MODEL.name):
            self._classifier = Classifier(_REWARD_MODEL, deployment, self.config, model, self._tokenizers)
        if model := self._models.get(JUDGE_ROLE):
            tokenizer = self._tokenizers[JUDGE_ROLE]
            settings = judge_settings(self.config, model, tokenizer)
            self.judge = Judge(deployment, settings, tokenizer, max_logprob_gap(self.config, settings.dtype))
            stack.callback(self.judge.close)
        return [role for role in (self._classifier, self.judge) if role]

    def with_model_scores(self, rows: Sequence[Row], texts: list[str], by_rule: list[Verdict]) -> list[Verdict]:
        """Mix the reward model's scores into the rule's verdicts, as training does. Each response has its own row."""
        if self._classifier is None:
            return by_rule
        numbers = {row.origin: number for number, row in enumerate(rows)}
        batch = Batch(
            origin=[row.origin for row in rows],
            raw_prompt=[prompt_of(row, self.config.data) for row in rows],
            columns=[row.columns for row in rows],
            row=torch.tensor([numbers[row.origin] for row in rows]),
        )
        by_model = self._classifier.score_texts(batch, texts)
        of_rule = Batch(score=torch.tensor([verdict["score"] for verdict in by_rule]), verdict=by_rule)
        return list(mixed_scores(self.config.reward, batch, by_model, of_rule if by_rule else None)["verdict"])
