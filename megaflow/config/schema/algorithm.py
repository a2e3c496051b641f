"""The keys under `algorithm`."""

from dataclasses import dataclass

from megaflow.config.schema.key import count, key

_KL_NAMES = ("kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3")
KL_ESTIMATORS = _KL_NAMES + tuple(f"{name}+" for name in _KL_NAMES)


@dataclass(frozen=True)
class KLControlConfig:
    type: str = key("fixed", "Whether the coefficient follows the KL", among=("fixed", "adaptive"))
    kl_coef: float = key(0.001, "The (first) coefficient", least=0)
    target_kl: float = key(0.1, "For `adaptive`", above=0)
    horizon: int = count(10000, "For `adaptive`, in responses")


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = key("gae", "`gae` (PPO, with a critic) or `grpo`")
    norm_adv_by_std_in_grpo: bool = key(True, "Divide by the group's standard deviation")
    gamma: float = key(1.0, "The discount", least=0, most=1)
    lam: float = key(1.0, "GAE's lambda", least=0, most=1)
    use_kl_in_reward: bool = key(False, "Subtract a KL penalty from each token's reward")
    kl_penalty: str = key("kl", "Its estimator. A trailing `+` takes k2's gradient", among=KL_ESTIMATORS)
    kl_ctrl: KLControlConfig = KLControlConfig()
