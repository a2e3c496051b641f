"""Read a reward on the driver, and check its code before any worker needs it."""

import inspect

from megaflow.config.schema import Config
from megaflow.rewards.function import RewardFunction


def load_reward(config: Config, section: str = "reward") -> RewardFunction:
    """Return the reward that a section of the config describes, ready to travel to the workers."""
    reward = RewardFunction(config, section)
    function = reward.load()
    reward.is_async = reward.source is not None and inspect.iscoroutinefunction(function)
    if reward.manager_source:
        from megaflow.rewards.manager import find_manager  # it imports torch, which a plain function does not need

        find_manager(reward, function, tokenizer=None)
    for source in filter(None, (reward.source, reward.manager_source)):
        source.pack_neighbours()
    return reward
