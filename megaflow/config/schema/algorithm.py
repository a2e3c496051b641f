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
    type: str = key("fixed", "`adaptive` steers the KL coefficient towards `target_kl`", among=("fixed", "adaptive"))
    kl_coef: float = key(0.001, "Coefficient of the KL penalty in the reward. `adaptive` starts from it", least=0)
    target_kl: float = key(0.1, "Target of `adaptive`, as the mean KL of a token", above=0)
    horizon: int = count(10000, "Responses over which `adaptive` changes the coefficient by at most about 20%")


@dataclass(frozen=True)
class FilterGroupsConfig:
    enable: bool = key(
        False,
        "DAPO's [dynamic sampling](algorithms.md#dynamic-sampling): replace prompts whose responses all score the same",
    )
    metric: str | None = key(None, "The reward's value that must vary in a group for it to be kept", unset="`score`")
    max_num_gen_batches: int = key(0, "Maximum sampling attempts to fill a batch. 0 or less means 10")


@dataclass(frozen=True)
class CorrectionConfig:
    rollout_is: str | None = key(
        None,
        "[Importance weights](algorithms.md#rollout-correction) of the old policy over the sampler, by token or by "
        "response",
        among=("token", "sequence"),
    )
    rollout_is_threshold: str = key("2.0", "Cap on the weights. With `LOW_HIGH`, a weight outside the range becomes 0")
    rollout_is_batch_normalize: bool = key(False, "Normalise the weights to a mean of 1")
    rollout_rs: str | None = key(
        None,
        "Divergence by which tokens or responses are rejected. Separate several with commas",
        among=_REJECTIONS,
        several=True,
    )
    rollout_rs_threshold: str | None = key(
        None,
        "Largest accepted divergence, or one for each measure. For `k1` it is `HIGH` or `LOW_HIGH`, on the sampler's "
        "probability over the old policy's",
    )
    bypass_mode: bool = key(False, "Use the sampler's log-probs as the old policy's, which saves a forward pass")
    loss_type: str = key(
        "ppo_clip", "In bypass mode, `reinforce` replaces the policy loss", among=("ppo_clip", REINFORCE)
    )

    @property
    def is_on(self) -> bool:
        return bool(self.rollout_is or self.rollout_rs)

    @property
    def needs_old_policy(self) -> bool:
        return self.is_on and not self.bypass_mode


@dataclass(frozen=True)
class DPOConfig:
    beta: float = key(0.1, "DPO's beta. A higher value keeps the model closer to the reference", above=0)
    label_smoothing: float = key(0.0, "Share of pairs assumed to be mislabelled", least=0, below=0.5)


@dataclass(frozen=True)
class KTOConfig:
    beta: float = key(0.1, "KTO's beta. A higher value keeps the model closer to the reference", above=0)
    desirable_weight: float = key(1.0, "Loss weight of rows labelled true", least=0)
    undesirable_weight: float = key(1.0, "Loss weight of rows labelled false", least=0)


@dataclass(frozen=True)
class RankingConfig:
    center_rewards_coefficient: float = key(0.0, "Weight of a term that pulls a pair's summed rewards to 0", least=0)


@dataclass(frozen=True)
class SafeRLHFConfig:
    cost_limit: float = key(0.0, "The limit on the mean cost in [Safe RLHF](flows.md#safe-rlhf)")
    cost_window: int = count(1, "Steps over which the cost is averaged")
    lambda_init: float = key(1.0, "Initial Lagrange multiplier", above=0)
    lambda_lr: float = key(0.1, "Learning rate of the multiplier's logarithm", least=0)
    lambda_max: float = key(5.0, "Upper bound of the multiplier", above=0)
    ptx_coeff: float = key(0.0, "Weight of the supervised loss on `ptx_files` in each update", least=0)
    ptx_files: Any = key(None, "Supervised examples, in the columns that `sft` reads")


@dataclass(frozen=True)
class ReSTConfig:
    thresholds: tuple[float, ...] = key(
        (0.5, 0.9),
        "Non-decreasing thresholds. For each, [ReST](flows.md#rest) fine-tunes on the responses that reach it",
    )
    threshold_kind: str = key(
        "score", "Whether a threshold is a score, or a quantile of the step's scores", among=("score", "quantile")
    )


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = key(
        "gae", "The [advantage estimator](algorithms.md#advantages), or your own as `FILE.py:NAME`"
    )
    norm_adv_by_std_in_grpo: bool = key(
        True, "Divide by the group's standard deviation in `grpo`, `grpo_passk` and `gdpo`"
    )
    gdpo_reward_keys: tuple[str, ...] | None = key(
        None, "Values of the reward's dict that `gdpo` normalises separately"
    )
    gdpo_reward_weights: tuple[float, ...] | None = key(None, "Weights of those values in their sum", unset="1 each")
    gamma: float = key(1.0, "Discount factor for each token", least=0, most=1)
    lam: float = key(1.0, "GAE's lambda. Lower values rely more on the critic", least=0, most=1)
    use_kl_in_reward: bool = key(False, "Subtract a KL penalty from each token's reward")
    kl_penalty: str = key("kl", "[KL estimator](algorithms.md#kl-terms) of that penalty", among=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = KLControlConfig()
    max_staleness: int = key(
        0,
        "Maximum age in steps of a trained token's weights. Above 0, sampling is [asynchronous](asynchrony.md)",
        least=0,
        most=_MOST_STALENESS,
    )
    slow_groups: str = key(
        "wait", "What to do with a group that is about to exceed `max_staleness`", among=("wait", "drop")
    )
    one_step_off_policy: bool = key(False, "Sample the next batch [while this one trains](algorithms.md#overlap)")
    filter_groups: FilterGroupsConfig = FilterGroupsConfig()
    rollout_correction: CorrectionConfig = CorrectionConfig()
    metrics: tuple[str, ...] = key((), "[Your own metric functions](extending.md), each as `FILE.py:NAME`")
    dpo: DPOConfig = DPOConfig()
    kto: KTOConfig = KTOConfig()
    reward_model: RankingConfig = RankingConfig()
    safe_rlhf: SafeRLHFConfig = SafeRLHFConfig()
    rest: ReSTConfig = ReSTConfig()

    @property
    def allowed_staleness(self) -> int:
        """Return the bound on a trained token's age in steps, by either way of sampling ahead."""
        return max(self.max_staleness, int(self.one_step_off_policy))
