"""Supply the modules of verl and slime that reward files import, where those packages are not installed."""

import importlib.metadata
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from megaflow.user_code import UserFile

_SCORERS = "megaflow.rewards.peers.verl_scorers"
_PROTOCOL = "megaflow.rewards.protocol"
_BOXES = {name: f"{_SCORERS}:{name}" for name in ("last_boxed_only_string", "remove_boxed")}
_MATH = {"compute_score": f"{_SCORERS}:math_score", "is_equiv": f"{_SCORERS}:is_equiv", **_BOXES}
_BATCH = dict.fromkeys(("DataProto", "DataProtoItem"), f"{_PROTOCOL}:DataProto")
_MANAGERS = {
    name: f"{_PROTOCOL}:{name}" for name in ("AbstractRewardManager", "RewardManagerBase", "RawRewardFn", "register")
}
_DEFAULT = dict.fromkeys(("default_compute_score", "_default_compute_score"), f"{_SCORERS}:default_compute_score")
# Each name is imported only when it is asked for, since some need torch.
_CONTENTS: dict[str, dict[str, str]] = {
    "verl": _BATCH,
    "verl.protocol": _BATCH,
    "verl.utils.ray_utils": {"get_event_loop": "asyncio:get_event_loop"},
    "verl.utils.reward_score": _DEFAULT,
    "verl.utils.reward_score.gsm8k": {
        "compute_score": f"{_SCORERS}:gsm8k_score",
        "extract_solution": f"{_SCORERS}:extract_solution",
    },
    "verl.utils.reward_score.math": _MATH,
    "verl.utils.reward_score.math_reward": _MATH,
    "verl.utils.reward_score.math_batch": {"compute_score_batched": f"{_SCORERS}:math_scores"},
    "verl.utils.reward_score.math_dapo": {"compute_score": f"{_SCORERS}:dapo_score", **_BOXES},
    "verl.utils.reward_score.math_verify": {"compute_score": f"{_SCORERS}:math_verify_score"},
    **{f"verl.workers.reward_manager{part}": _MANAGERS for part in ("", ".abstract", ".registry")},
    **{f"verl.experimental.reward_loop.reward_manager{part}": _MANAGERS for part in ("", ".base", ".registry")},
    "slime.utils.types": {"Sample": "megaflow.rewards.peers.slime:Sample"},
}


def supplied(module: str, name: str) -> Any:
    if name not in _CONTENTS.get(module, {}):
        raise AttributeError(f"megaflow supplies only a part of {module}, which has no {name}")
    source, _, own_name = _CONTENTS[module][name].partition(":")
    return getattr(importlib.import_module(source), own_name)


class _PeerModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_ours = any(f"{module}.".startswith(f"{name}.") for module in _CONTENTS)
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(supplied, module.__name__)


_FINDER = _PeerModules()


def supply_peers_modules() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)  # last, so that an installed package comes first


def scorer_notes(files: Iterable[UserFile | None]) -> Iterator[str]:
    """Say so if a file will get megaflow's scorers where it asks for verl's, since a few answers score differently."""
    for file in files:
        if file and file.mentions("reward_score") and file.mentions("verl.utils") and not _is_verl_installed():
            yield (
                f"verl is not installed, so {file.path} gets megaflow's scorers under verl's names. They ignore "
                "reasoning and compare by value; docs/rewards.md lists where they differ"
            )


def _is_verl_installed() -> bool:
    return any(importlib.metadata.distributions(name="verl"))
