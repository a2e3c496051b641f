"""The keys under `algorithm`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

REINFORCE = "reinforce"
_MOST_STALENESS = 1024
_KL_NAMES = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
KL_ESTIMATORS = _KL_NAMES + tuple(f"{name}+" for name in _KL_NAMES)
_REJECTIONS = (
    *(f"{level}_k{order}" for level in ("token", "seq_sum", "seq_mean") for order in (1, 2, 3)),
    "seq_max_k2",
    "seq_max_k3",
)


@dataclass(frozen=True)
class KLControlConfig:
    type: str = key(
        "fixed",
        "With `adaptive`, the KL penalty's coefficient changes so that the KL nears `target_kl`",
        among=("fixed", "adaptive"),
    )
    kl_coef: float = key(
        0.001, "The KL penalty in the reward is multiplied by this. Under `adaptive`, this is the first value", least=0
    )
    target_kl: float = key(
        0.1,
        "Under `adaptive`, the coefficient rises while a token's mean KL is above this, and falls while it is below",
        above=0,
    )
    horizon: int = count(
        10000, "Under `adaptive`, the coefficient changes by at most about a fifth over this many responses"
    )


@dataclass(frozen=True)
class FilterGroupsConfig:
    enable: bool = key(
        False,
        "A prompt whose responses all score the same is replaced by another. That is DAPO's [dynamic "
        "sampling](algorithms.md#dynamic-sampling)",
    )
    metric: str | None = key(
        None,
        "A group is kept if its responses differ in this. It is `score`, or another value that the reward returns",
        unset="`score`",
    )
    max_num_gen_batches: int = key(
        0, "A step makes at most this many attempts to fill its batch. At 0 or less it makes 10"
    )


@dataclass(frozen=True)
class CorrectionConfig:
    rollout_is: str | None = key(
        None,
        "The loss is [weighted](algorithms.md#rollout-correction) by the old policy's probability over the sampler's, "
        "of each token or of the whole response",
        among=("token", "sequence"),
    )
    rollout_is_threshold: str = key(
        "2.0", "A larger weight is cut down to this. With `LOW_HIGH`, a weight outside those bounds becomes 0"
    )
    rollout_is_batch_normalize: bool = key(False, "The weights are scaled so that their mean is 1")
    rollout_rs: str | None = key(
        None,
        "Tokens or responses are left out if the two policies diverge by this measure. Several measures may have "
        "commas between them",
        among=_REJECTIONS,
        several=True,
    )
    rollout_rs_threshold: str | None = key(
        None,
        "This is the largest divergence that is accepted, or one for each measure. For `k1` it is `HIGH` or "
        "`LOW_HIGH`, and bounds the sampler's probability over the old policy's",
    )
    bypass_mode: bool = key(False, "The sampler's log-probs stand for the old policy's, which saves a forward pass")
    loss_type: str = key(
        "ppo_clip", "In bypass mode, `reinforce` takes the place of the policy loss", among=("ppo_clip", REINFORCE)
    )

    @property
    def is_on(self) -> bool:
        return bool(self.rollout_is or self.rollout_rs)

    @property
    def needs_old_policy(self) -> bool:
        return self.is_on and not self.bypass_mode


@dataclass(frozen=True)
class DPOConfig:
    beta: float = key(
        0.1,
        "DPO multiplies the log-ratio to the reference by this. A higher value keeps the model closer to the reference",
        above=0,
    )
    label_smoothing: float = key(
        0.0, "DPO takes this share of the pairs to be labelled the wrong way round", least=0, below=0.5
    )


@dataclass(frozen=True)
class KTOConfig:
    beta: float = key(
        0.1,
        "KTO multiplies the log-ratio to the reference by this. A higher value keeps the model closer to the reference",
        above=0,
    )
    desirable_weight: float = key(1.0, "The loss of a row labelled true is multiplied by this", least=0)
    undesirable_weight: float = key(1.0, "The loss of a row labelled false is multiplied by this", least=0)


@dataclass(frozen=True)
class RankingConfig:
    center_rewards_coefficient: float = key(
        0.0, "This weighs a term that pulls the sum of a pair's two rewards towards 0", least=0
    )


@dataclass(frozen=True)
class SafeRLHFConfig:
    cost_limit: float = key(0.0, "[Safe RLHF](flows.md#safe-rlhf) aims to keep the mean cost under this")
    cost_window: int = count(1, "The mean cost is taken over this many of the latest steps")
    lambda_init: float = key(1.0, "The Lagrange multiplier starts at this value", above=0)
    lambda_lr: float = key(0.1, "This is the learning rate of the multiplier's logarithm", least=0)
    lambda_max: float = key(5.0, "The multiplier never rises above this", above=0)
    ptx_coeff: float = key(
        0.0, "The supervised loss on `ptx_files` is multiplied by this, and added to each update", least=0
    )
    ptx_files: Any = key(None, "These files hold the supervised examples, in the columns that `sft` reads")


@dataclass(frozen=True)
class ReSTConfig:
    thresholds: tuple[float, ...] = key(
        (0.5, 0.9),
        "For each of these values in turn, [ReST](flows.md#rest) fine-tunes on the responses that reach it. They may "
        "not fall",
    )
    threshold_kind: str = key(
        "score",
        "This says whether a threshold is a score, or a quantile of the step's scores",
        among=("score", "quantile"),
    )


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = key(
        "gae", "This [estimator](algorithms.md#advantages) turns rewards into advantages. Your own is `FILE.py:NAME`"
    )
    norm_adv_by_std_in_grpo: bool = key(
        True, "`grpo`, `grpo_passk` and `gdpo` divide an advantage by the standard deviation of its group"
    )
    gdpo_reward_keys: tuple[str, ...] | None = key(
        None, "`gdpo` normalises these values of the reward's dict one by one"
    )
    gdpo_reward_weights: tuple[float, ...] | None = key(
        None, "`gdpo` adds up those values with these weights", unset="1 each"
    )
    gamma: float = key(
        1.0, "A later token's reward is discounted by this factor for each token in between", least=0, most=1
    )
    lam: float = key(
        1.0,
        "This is GAE's lambda. At 1 the return is the rewards alone, and lower values rely more on the critic",
        least=0,
        most=1,
    )
    use_kl_in_reward: bool = key(
        False, "A penalty for the KL divergence from the reference is subtracted from each token's reward"
    )
    kl_penalty: str = key("kl", "That penalty uses this [estimator](algorithms.md#kl-terms)", among=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = KLControlConfig()
    max_staleness: int = key(
        0,
        "Sampling [runs ahead](asynchrony.md) of training, and a trained token's weights are at most this many steps "
        "old. At 0 the run is on policy",
        least=0,
        most=_MOST_STALENESS,
    )
    slow_groups: str = key(
        "wait",
        "This says whether a step waits for a group that is about to be too old, or lets it be dropped",
        among=("wait", "drop"),
    )
    one_step_off_policy: bool = key(
        False, "The next step's batch is [sampled while this one trains](algorithms.md#overlap)"
    )
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()
    rollout_correction: CorrectionConfig = CorrectionConfig()
    metrics: tuple[str, ...] = key(
        (),
        "These [functions of your own](extending.md) compute further metrics of each step's batch. Each is "
        "`FILE.py:NAME`",
    )
    dpo: DPOConfig = DPOConfig()
    kto: KTOConfig = KTOConfig()
    reward_model: RankingConfig = RankingConfig()
    safe_rlhf: SafeRLHFConfig = SafeRLHFConfig()
    rest: ReSTConfig = ReSTConfig()

    @property
    def allowed_staleness(self) -> int:
        """Return the bound on a trained token's age in steps, by either way of sampling ahead."""
        return max(self.max_staleness, int(self.one_step_off_policy))
