"""Supply the modules of verl and slime that users' rewards, tools and agent loops import.

There is one rule, in every process. A name that is listed here is megaflow's, whether or not the package is installed,
so that no result depends on that. Any other name comes from the installed package, if there is one.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from megaflow.user_code import UserFile


def _from(module: str, names: str) -> dict[str, str]:
    """Map each of the space-separated names to its place in one of megaflow's modules."""
    return {name: f"megaflow.{module}:{name}" for name in names.split()}


_SCORERS = "megaflow.rewards.peers.verl_scorers"
_BOXES = _from("rewards.peers.verl_scorers", "last_boxed_only_string remove_boxed")
_MATH = {"compute_score": f"{_SCORERS}:math_score", "is_equiv": f"{_SCORERS}:is_equiv", **_BOXES}
_BATCH = dict.fromkeys(("DataProto", "DataProtoItem"), "megaflow.rewards.manager:DataProto")
_MANAGERS = _from("rewards.manager", "AbstractRewardManager RewardManagerBase RawRewardFn register")
_DEFAULT = dict.fromkeys(("default_compute_score", "_default_compute_score"), f"{_SCORERS}:default_compute_score")
_LOOP = (
    _from("agents.verl.loops", "AgentLoopBase AgentLoopOutput AgentLoopMetrics DictConfigWrap register")
    | _from("agents.verl.services", "ToolListWrap")
    | dict.fromkeys(("AsyncLLMServerManager", "LLMServerClient"), "megaflow.agents.verl.services:ServerManager")
)
_SINGLE_TURN = _from("agents.verl.built_in", "SingleTurnAgentLoop")
_TOOL_LOOP = _from("agents.verl.built_in", "ToolAgentLoop AgentState")
_TOOL_LOOP["AgentData"] = "megaflow.agents.verl.built_in:ToolLoopData"
_PARSER = _from("agents.verl.services", "ToolParser FunctionCall")
_SCHEMAS = _from(
    "agents.tools.verl",
    "ToolResponse OpenAIFunctionToolSchema OpenAIFunctionSchema OpenAIFunctionParametersSchema "
    "OpenAIFunctionPropertySchema OpenAIFunctionParsedSchema OpenAIFunctionCallSchema OpenAIFunctionToolCall",
)
_REGISTRY = _from("agents.verl.services", "initialize_tools_from_config")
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
    "verl.experimental.agent_loop": _LOOP | _SINGLE_TURN | _TOOL_LOOP,
    "verl.experimental.agent_loop.agent_loop": _LOOP,
    "verl.experimental.agent_loop.single_turn_agent_loop": _LOOP | _SINGLE_TURN,
    "verl.experimental.agent_loop.tool_agent_loop": _LOOP | _TOOL_LOOP | _PARSER,
    "verl.experimental.agent_loop.tool_parser": _PARSER,
    "verl.tools.base_tool": _from("agents.tools.verl", "BaseTool") | _SCHEMAS,
    "verl.tools.function_tool": _from("agents.tools.verl", "function_tool")
    | _from("agents.verl.services", "FunctionTool normalize_function_tool_return"),
    "verl.tools.schemas": _SCHEMAS,
    "verl.tools.tool_registry": _REGISTRY,
    "verl.tools.utils.tool_registry": _REGISTRY,
    "verl.utils.profiler": _from("agents.verl.loops", "simple_timer"),
    "verl.utils.rollout_trace": _from("agents.verl.loops", "rollout_trace_op"),
    "verl.workers.rollout.llm_server": {"LLMServerClient": _LOOP["LLMServerClient"]},
    "verl.workers.rollout.replica": _from("agents.verl.services", "TokenOutput"),
    "slime.utils.types": {"Sample": "megaflow.rewards.peers.slime:Sample"},
}


class _PeerModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _is_supplied(name):
            return None
        installed = _installed(name, path)
        spec = ModuleSpec(name, self, loader_state=installed, is_package=True)
        if installed:  # its other modules are found as usual
            spec.submodule_search_locations = list(installed.submodule_search_locations or ())
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        installed = cache(partial(_run_installed, module.__spec__.loader_state))
        vars(module)["__all__"] = list(_CONTENTS.get(module.__name__, ()))
        vars(module)["__getattr__"] = partial(_attribute, module, installed)


_FINDER = _PeerModules()
_RUNNING: list[ModuleSpec] = []  # a package's file may import from the package


def supply_peers_modules() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
        for name in list(filter(_is_supplied, sys.modules)):  # the user's program may have imported the package
            del sys.modules[name]


def scorer_notes(files: Iterable[UserFile | None]) -> Iterator[str]:
    """Say so if a file will get megaflow's scorers where it asks for verl's, since a few answers score differently."""
    for file in files:
        if file and file.mentions("reward_score") and file.mentions("verl.utils"):
            yield (
                f"{file.path} gets megaflow's scorers under verl's names. They ignore reasoning and compare by value; "
                "docs/rewards.md lists where they differ"
            )


def _is_supplied(name: str) -> bool:
    return any(f"{module}.".startswith(f"{name}.") for module in _CONTENTS)


def _installed(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    finders = (finder for finder in sys.meta_path if finder is not _FINDER)
    return next((spec for finder in finders if (spec := finder.find_spec(name, path))), None)


def _attribute(module: ModuleType, installed: Callable[[], ModuleType | None], name: str) -> Any:
    if name in _CONTENTS.get(module.__name__, ()):
        source, _, own_name = _CONTENTS[module.__name__][name].partition(":")
        return getattr(importlib.import_module(source), own_name)
    # An import asks for a submodule as an attribute first, which must not run the package's own file.
    submodule = f"{module.__name__}.{name}"
    is_pythons = name.startswith("__") and name != "__version__"
    if is_pythons or _is_supplied(submodule) or _installed(submodule, module.__path__) or not installed():
        raise AttributeError(f"megaflow supplies only a part of {module.__name__}, which has no {name}")
    return getattr(installed(), name)


def _run_installed(spec: ModuleSpec | None) -> ModuleType | None:
    """Return the installed package's own module, which stays out of `sys.modules`."""
    if spec is None or spec.loader is None or spec in _RUNNING:
        return None
    module = importlib.util.module_from_spec(spec)
    _RUNNING.append(spec)
    try:
        spec.loader.exec_module(module)
    finally:
        _RUNNING.remove(spec)
    return module
