"""The models that `megaflow eval` may need: a judge for the reward function, and a reward model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from megaflow.config.keys import with_values
from megaflow.config.schema import Config
from megaflow.config.schema.reward import JUDGE_ROLE
from megaflow.data.fields import prompt_of
from megaflow.data.files import Row
from megaflow.episode import Task
from megaflow.errors import UserError, refuse
from megaflow.inference.judge import Judge
from megaflow.preflight.cluster_plan import ClusterPlan
from megaflow.preflight.decisions import on_all_devices
from megaflow.preflight.judge import with_verls_judge
from megaflow.preflight.models import find_models, load_tokenizers
from megaflow.rewards.verdicts import Verdict
from megaflow.roles.scoring_model import Classifier
from megaflow.roles.specs import JUDGE, RoleSpec, scoring_model
from megaflow.run.cluster import Cluster
from megaflow.scoring.mixing import mixed_verdicts
from megaflow.tracking.console import say

_REWARD_MODEL = scoring_model("reward")


class ScoringModels:
    """The constructor checks the models, before Ray starts. Both share all devices, and stay on them."""

    def __init__(self, config: Config) -> None:
        config = with_verls_judge(config)
        roles: dict[str, RoleSpec] = {JUDGE_ROLE: JUDGE} if config.judge.model_path else {}
        if config.reward.reward_model.enable:
            if not _REWARD_MODEL.path(config):
                raise UserError(f"{_REWARD_MODEL.path_key} is not set: give a Hugging Face name or folder")
            roles[_REWARD_MODEL.name] = _REWARD_MODEL
        config, placement = on_all_devices(config, roles, samples=JUDGE_ROLE in roles)
        decided = {
            "judge.free_cache_engine": False,
            "reward.reward_model.megatron.param_offload": False,
            "reward.reward_model.rule_weight": config.reward.rule_weight,
        }
        self.config = config = with_values(config, decided)
        models = find_models(config, roles, needs_weights=True)
        refuse(placement.faults(config, roles, {name: model.spec for name, model in models.items()}))
        self._plan = ClusterPlan(config, placement, roles, models, load_tokenizers(config, roles, models))
        self.judge: Judge | None = None
        self._classifier: Classifier | None = None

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
