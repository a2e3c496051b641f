"""The models that `megaflow eval` may need: a judge for the reward function, and a reward model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.config.schema.reward import JUDGE_ROLE
from megaflow.data.fields import prompt_of
from megaflow.data.files import Row
from megaflow.episode import Task
from megaflow.errors import UserError, refuse
from megaflow.inference.judge import Judge
from megaflow.models.tokenizer import load_tokenizer
from megaflow.preflight.cluster_plan import ClusterPlan
from megaflow.preflight.device import choose_device, choose_dtype
from megaflow.preflight.inputs import rule_weight
from megaflow.preflight.judge import load_judges_tokenizer, with_verls_judge
from megaflow.preflight.models import find_models
from megaflow.preflight.placement import Placement
from megaflow.rewards.verdicts import Verdict
from megaflow.roles.scoring_model import Classifier
from megaflow.roles.specs import JUDGE, RoleSpec, scoring_model
from megaflow.run.cluster import Cluster
from megaflow.scoring.mixing import mixed_verdicts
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
        }
        self.config = config = with_values(config, decided)
        models = find_models(config, roles, needs_weights=True)
        placement = Placement.of(config, roles, torch.cuda.device_count() if device == "cuda" else 0)
        refuse(placement.faults(config, roles, {name: model.spec for name, model in models.items()}))
        tokenizers = {
            name: load_judges_tokenizer(config, model)
            if name == JUDGE_ROLE
            else load_tokenizer(model, _REWARD_MODEL.path_key, config.model.trust_remote_code)
            for name, model in models.items()
        }
        self._plan = ClusterPlan(config, placement, roles, models, tokenizers)
        self.judge: Judge | None = None
        self._classifier: Classifier | None = None

    @property
    def has_rule(self) -> bool:
        return bool(self.config.reward.reward_model.rule_weight)

    @contextmanager
    def started(self) -> Iterator[None]:
        plan = self._plan
        devices = "GPUs" if plan.config.trainer.device == "cuda" else "the CPU"
        say(f"starting the {' and the '.join(plan.roles)} on {devices}")
        with Cluster(plan) as cluster:
            self.judge = cluster.roles.get(JUDGE_ROLE)
            self._classifier = cluster.roles.get(_REWARD_MODEL.name)
            yield

    def with_model_scores(self, rows: Sequence[Row], texts: list[str], by_rule: list[Verdict]) -> list[Verdict]:
        """Mix the reward model's scores into the rule's verdicts, as training does. Each response has its own row."""
        if self._classifier is None:
            return by_rule
        data = self.config.data
        tasks = [
            Task(0, np.empty(0), 0, origin=row.origin, raw_prompt=prompt_of(row, data), columns=row.columns)
            for row in rows
        ]
        by_model = self._classifier.score_now(list(zip(tasks, texts, strict=True)))
        return mixed_verdicts(self.config.reward, by_model, by_rule)
