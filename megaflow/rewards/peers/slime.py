"""Call a reward that was written for slime, as `reward(args, sample)`."""

import enum
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class ResponseTokens(NamedTuple):
    """What only slime's rewards are sent."""

    prompt: list[int]
    response: list[int]
    is_truncated: bool


class Sample:
    """A response. An attribute that megaflow cannot fill is missing, so that reading it is an error."""

    class Status(enum.Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class _SlimeArguments:
    def __init__(self, key: str, values: Mapping[str, Any]) -> None:
        vars(self).update(values, _key=key)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"args has no {name}; give it as {vars(self).get('_key')}.{name}")


def second_of_slimes_parameters(function: Callable[..., Any]) -> str | None:
    """Return `sample` or `samples` if the function starts as slime's do, and else None."""
    if not inspect.isfunction(function):
        return None
    names = list(inspect.signature(function).parameters)
    return names[1] if names[:2] in (["args", "sample"], ["args", "samples"]) else None


def as_verls_function(function: Callable[..., Any], key: str, values: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a function of a call's values. `key` names the `values`, which slime's function gets as `args`."""
    args = _SlimeArguments(key, values)

    def named_score(result: Any) -> Any:
        has_key = isinstance(result, Mapping) and "reward_key" in values
        return {**result, "score": result[values["reward_key"]]} if has_key else result

    def call(*of_call: Any) -> Any:
        return named_score(function(args, _sample(*of_call)))

    async def call_and_wait(*of_call: Any) -> Any:
        return named_score(await function(args, _sample(*of_call)))

    return call_and_wait if inspect.iscoroutinefunction(function) else call


def _sample(
    source: str, response: str, truth: Any, extra_info: Any, prompt: Any, messages: Any, tokens: ResponseTokens | None
) -> Sample:
    fields = {"prompt": prompt, "response": response, "label": truth, "metadata": extra_info, "reward": None}
    if tokens:
        fields["tokens"] = tokens.prompt + tokens.response
        fields["response_length"] = len(tokens.response)
        fields["status"] = Sample.Status.TRUNCATED if tokens.is_truncated else Sample.Status.COMPLETED
    return Sample(**fields)
