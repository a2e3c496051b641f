"""Make verl's imports work in a process that runs agents, whether or not verl is installed."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from megaflow.agents.verl import loops, tools
from megaflow.rewards.peers.modules import supplied


@contextmanager
def simple_timer(name: str, timings: dict[str, float]) -> Iterator[None]:
    began = time.perf_counter()
    yield
    timings[name] = timings.get(name, 0) + time.perf_counter() - began


def rollout_trace_op(function: Callable[..., Any]) -> Callable[..., Any]:
    """Leave a function as it is, since megaflow has no tracing."""
    return function


_LOOP: list[Any] = [loops.AgentLoopBase, loops.AgentLoopOutput, loops.AgentLoopMetrics, loops.register]
_CONTENTS: dict[str, list[Any]] = {
    "verl.tools.base_tool": [tools.BaseTool, tools.OpenAIFunctionToolSchema, tools.ToolResponse],
    "verl.tools.function_tool": [tools.function_tool],
    "verl.tools.schemas": [
        tools.OpenAIFunctionParametersSchema,
        tools.OpenAIFunctionPropertySchema,
        tools.OpenAIFunctionSchema,
        tools.OpenAIFunctionToolSchema,
        tools.ToolResponse,
    ],
    "verl.experimental.agent_loop": _LOOP,
    "verl.experimental.agent_loop.agent_loop": _LOOP,
    "verl.experimental.agent_loop.tool_parser": [loops.FunctionCall, loops.ToolParser],
    "verl.utils.profiler": [simple_timer],
    "verl.utils.rollout_trace": [rollout_trace_op],
    "verl.workers.rollout.replica": [loops.TokenOutput],
}


def provide_verls_modules() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]
    for name, contents in _CONTENTS.items():
        vars(_module(name)).update({item.__name__: item for item in contents})


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        module = ModuleType(name)
        module.__path__ = []
        vars(module)["__getattr__"] = partial(supplied, name)  # the driver also runs rewards
        sys.modules[name] = module
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(_module(parent), own, module)
    return sys.modules[name]
