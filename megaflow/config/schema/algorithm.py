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
    type: str = key("fixed", "Whether the coefficient follows the KL", among=("fixed", "adaptive"))
    kl_coef: float = key(0.001, "The (first) coefficient", least=0)
    target_kl: float = key(0.1, "For `adaptive`", above=0)
    horizon: int = count(10000, "For `adaptive`, in responses")


@dataclass(frozen=True)
class FilterGroupsConfig:
    enable: bool = key(False, "DAPO's dynamic sampling: replace prompts whose responses all score the same")
    metric: str | None = key(
        None, "What has to differ: `score`, or another value that the reward returns", unset="`score`"
    )
    max_num_gen_batches: int = key(0, "The most attempts a step; 0 or less is 10")


@dataclass(frozen=True)
class CorrectionConfig:
    rollout_is: str | None = key(
        None, "Weigh by the old policy's probability over the sampler's", among=("token", "sequence")
    )
    rollout_is_threshold: str = key("2.0", "Truncate weights there; or, with `LOW_HIGH`, zero those outside")
    rollout_is_batch_normalize: bool = key(False, "Scale the weights to a mean of 1")
    rollout_rs: str | None = key(
        None,
        "Mask tokens or responses that diverge by this measure, or by any of several with commas between them",
        among=_REJECTIONS,
        several=True,
    )
    rollout_rs_threshold: str | None = key(
        None,
        "The largest divergence, or one for each measure. For `k1`, it is `HIGH` or `LOW_HIGH` of the sampler's "
        "probability over the old policy's",
    )
    bypass_mode: bool = key(False, "Take the sampler's log-probs as the old policy's, which saves a pass")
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
    beta: float = key(0.1, "How closely to stay with the reference", above=0)
    label_smoothing: float = key(0.0, "The share of pairs taken to be the wrong way round", least=0, below=0.5)


@dataclass(frozen=True)
class KTOConfig:
    beta: float = key(0.1, "How closely to stay with the reference", above=0)
    desirable_weight: float = key(1.0, "The weight of rows labelled true", least=0)
    undesirable_weight: float = key(1.0, "The weight of rows labelled false", least=0)


@dataclass(frozen=True)
class RankingConfig:
    center_rewards_coefficient: float = key(0.0, "Pulls a pair's two rewards towards a sum of 0", least=0)


@dataclass(frozen=True)
class SafeRLHFConfig:
    cost_limit: float = key(0.0, "The mean cost to stay under")
    cost_window: int = count(1, "Steps over which the cost is averaged")
    lambda_init: float = key(1.0, "The first Lagrange multiplier", above=0)
    lambda_lr: float = key(0.1, "The rate of its logarithm", least=0)
    lambda_max: float = key(5.0, "Its ceiling", above=0)
    ptx_coeff: float = key(0.0, "The weight of the supervised term", least=0)
    ptx_files: Any = key(None, "Its examples, in `sft`'s columns")


@dataclass(frozen=True)
class ReSTConfig:
    thresholds: tuple[float, ...] = key((0.5, 0.9), "Rising; each is one round of fine-tuning on what reaches it")
    threshold_kind: str = key("score", "A score, or a quantile of the step's scores", among=("score", "quantile"))


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = key("gae", "An [estimator](algorithms.md#advantages), or `FILE.py:NAME`")
    norm_adv_by_std_in_grpo: bool = key(True, "Divide by the group's standard deviation")
    gdpo_reward_keys: tuple[str, ...] | None = key(
        None, "The values of the reward's dict that `gdpo` normalises one by one"
    )
    gdpo_reward_weights: tuple[float, ...] | None = key(None, "The weight of each of those values", unset="1 each")
    gamma: float = key(1.0, "The discount", least=0, most=1)
    lam: float = key(1.0, "GAE's lambda", least=0, most=1)
    use_kl_in_reward: bool = key(False, "Subtract a KL penalty from each token's reward")
    kl_penalty: str = key("kl", "Its estimator. A trailing `+` takes k2's gradient", among=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = KLControlConfig()
    max_staleness: int = key(
        0,
        "[Sample ahead](asynchrony.md), with a trained token's weights at most so many steps old; 0 is on policy",
        least=0,
        most=_MOST_STALENESS,
    )
    slow_groups: str = key(
        "wait", "Whether the trainer waits for a group that is about to be too old", among=("wait", "drop")
    )
    one_step_off_policy: bool = key(False, "[Sample the next batch while this one trains](algorithms.md#overlap)")
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()
    rollout_correction: CorrectionConfig = CorrectionConfig()
    metrics: tuple[str, ...] = key((), "[Your own metrics](extending.md) of each step's batch, as `FILE.py:NAME`")
    dpo: DPOConfig = DPOConfig()
    kto: KTOConfig = KTOConfig()
    reward_model: RankingConfig = RankingConfig()
    safe_rlhf: SafeRLHFConfig = SafeRLHFConfig()
    rest: ReSTConfig = ReSTConfig()

    @property
    def allowed_staleness(self) -> int:
        """Return the bound on a trained token's age in steps, by either way of sampling ahead."""
        return max(self.max_staleness, int(self.one_step_off_policy))
