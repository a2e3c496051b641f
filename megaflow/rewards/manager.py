"""A user's reward manager class, which scores a whole batch at once, by the response or by the token."""

import asyncio
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor

from megaflow.errors import UserError
from megaflow.rewards.function import RewardFunction, takes
from megaflow.rewards.verdicts import INVALID, TOKEN_SCORES, Failure, Verdict, WholeBatch, to_verdict


@dataclass
class DataProto:
    """verl's batch, as far as a manager needs it. An index gives one row, and a slice gives a batch."""

    batch: dict[str, Tensor]
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.batch["responses"])

    def __getitem__(self, rows: Any) -> "DataProto":
        tensors = {name: column[rows] for name, column in self.batch.items()}
        return DataProto(
            tensors, {name: column[rows] for name, column in self.non_tensor_batch.items()}, self.meta_info
        )

    def __iter__(self) -> Iterator["DataProto"]:
        return (self[row] for row in range(len(self)))

    @classmethod
    def of(cls, whole: WholeBatch, pad: int, source_key: str) -> "DataProto":
        """Prompts are padded on the left and responses on the right."""
        prompts, prompt_mask = _padded(whole.prompts, pad, "left")
        responses, response_mask = _padded(whole.responses, pad, "right")
        mask = torch.cat([prompt_mask, response_mask], dim=1)
        tensors = {
            "prompts": prompts,
            "responses": responses,
            "input_ids": torch.cat([prompts, responses], dim=1),
            "attention_mask": mask,
            "response_mask": response_mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        }
        rows = []
        for columns, (source, _, truth, extra_info, _) in zip(whole.columns, whole.calls, strict=True):
            holder = columns["reward_model"] if isinstance(columns.get("reward_model"), dict) else {}
            known = {"data_source": source, source_key: source, "extra_info": extra_info}
            rows.append(copy.deepcopy(columns | known | {"reward_model": holder | {"ground_truth": truth}}))
        names = dict.fromkeys(name for row in rows for name in row)
        return cls(tensors, {name: np.fromiter((row.get(name) for row in rows), object) for name in names})


class AbstractRewardManager:
    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def _extract_reward_from_rm_scores(self, data: DataProto, return_dict: bool = False) -> None:
        """A manager's batch never holds a reward model's scores."""


class RewardManagerBase:
    def __init__(self, config: Any, tokenizer: Any, compute_score: Callable[..., Any] | None = None) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.compute_score = compute_score
        self.loop = asyncio.get_event_loop()


RawRewardFn = Callable[..., Any]


def register(name: str) -> Callable[[Any], Any]:
    """Return verl's decorator, which gives a class a name for `reward_manager.name`."""

    def named(manager: Any) -> Any:
        manager.registered_name = name
        return manager

    return named


def verl_names(default_compute_score: Callable[..., Any]) -> dict[str, Any]:
    """Return the names of verl's that a manager's file has without importing them."""
    return {
        "DataProto": DataProto,
        "DataProtoItem": DataProto,
        "AbstractRewardManager": AbstractRewardManager,
        "RewardManagerBase": RewardManagerBase,
        "get_event_loop": asyncio.get_event_loop,
        "RawRewardFn": RawRewardFn,
        "register": register,
        "default_compute_score": default_compute_score,
        "_default_compute_score": default_compute_score,
    }


def _padded(rows: list[list[int]], pad: int, side: str) -> tuple[Tensor, Tensor]:
    tokens = [torch.tensor(row, dtype=torch.long) for row in rows]
    masks = [torch.ones_like(row) for row in tokens]
    padded = torch.nn.utils.rnn.pad_sequence
    return padded(tokens, True, pad, side), padded(masks, True, 0, side)


def find_manager(reward: RewardFunction, function: Callable[..., Any], tokenizer: Any) -> Callable[[], Any]:
    """Find the manager's class, and return its constructor bound to those of verl's arguments that it takes."""
    assert reward.manager_source
    built_in = partial(_built_in_score, reward)  # not a closure, since a manager may pickle it for a process pool
    module = reward.manager_source.load(verl_names(built_in))
    name = reward.config.reward_manager.name
    classes = [c for c in vars(module).values() if isinstance(c, type) and _is_manager(c)]
    own = [c for c in classes if c.__module__ == module.__name__]
    found = [c for c in classes if name in (c.__name__, vars(c).get("registered_name"))] if name else own
    if len(set(found)) != 1:
        raise UserError(
            f"{reward.section}.reward_manager.name should name one class with __call__(data) or run_single(data) in "
            f"{reward.manager_source.path}, which has {', '.join(c.__name__ for c in own) or 'none'}"
        )
    manager = found[0]
    data = reward.whole.data
    config = OmegaConf.create(dataclasses.asdict(reward.whole), flags={"allow_objects": True})
    offered = {
        "config": config,
        "tokenizer": tokenizer,
        "num_examine": 0,
        "compute_score": _Tolerant(function) if reward.source else built_in,
        "reward_fn_key": data.data_source_key or data.reward_fn_key,
    }
    signature = inspect.signature(manager)
    # Through **kwargs it gets only what verl gives, since it may hand the rest on to the function.
    arguments = {
        name: value
        for name, value in offered.items()
        if name in signature.parameters or (name != "config" and takes(signature, name))
    }
    if "config" not in arguments or all(takes(signature, name) for name in reward.config.reward_kwargs):
        arguments |= dict(config[reward.section].reward_kwargs)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"{manager.__name__} in {reward.manager_source.path} should take any of {', '.join(offered)}, and the "
            f"entries of {reward.section}.reward_kwargs: {error}"
        ) from None
    return partial(manager, **arguments)


class Manager:
    """Calls the user's manager on a batch, and turns what it returns into verdicts."""

    def __init__(self, reward: RewardFunction, function: Callable[..., Any], tokenizer: Any) -> None:
        self._loop = asyncio.get_event_loop()
        self._manager = find_manager(reward, function, tokenizer)()
        self._pad = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id or 0
        self._source_key = reward.whole.data.data_source_key or reward.whole.data.reward_fn_key

    def __call__(self, whole: WholeBatch) -> list[Verdict | Failure] | Failure:
        asyncio.set_event_loop(self._loop)  # a manager's own asyncio.run leaves the thread without one
        data = DataProto.of(whole, self._pad, self._source_key)
        run = self._loop.run_until_complete
        if not callable(self._manager):
            results = run(asyncio.gather(*(self._manager.run_single(data[row : row + 1]) for row in range(len(data)))))
            return [to_verdict(dict(r.get("reward_extra_info", {})) | {"score": r["reward_score"]}) for r in results]
        wants_dict = {"return_dict": True} if "return_dict" in inspect.signature(self._manager).parameters else {}
        result = self._manager(data, **wants_dict)
        result = run(result) if inspect.isawaitable(result) else result
        return _verdicts(result, whole)


def _is_manager(candidate: type) -> bool:
    return any(name in vars(base) for base in candidate.__mro__ for name in ("__call__", "run_single"))


def _built_in_score(
    reward: RewardFunction, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
) -> float:
    return float(reward.built_in(data_source, solution_str, ground_truth)["score"])


class _Tolerant:
    """The function as managers expect it: taking extra_info, and giving its result at once unless they await it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._takes_extra_info = takes(inspect.signature(function), "extra_info")
        if inspect.iscoroutinefunction(function):
            inspect.markcoroutinefunction(self)

    def __call__(self, *values: Any, **named: Any) -> Any:
        if not self._takes_extra_info:
            named.pop("extra_info", None)
        result = self._function(*values, **named)
        if inspect.isawaitable(result) and not (loop := asyncio.get_event_loop()).is_running():
            return loop.run_until_complete(result)
        return result


def _verdicts(result: Any, whole: WholeBatch) -> list[Verdict | Failure] | Failure:
    extras = (result.get("reward_extra_info") or {}) if isinstance(result, Mapping) else {}
    given = result.get("reward_tensor") if isinstance(result, Mapping) else result
    rows = len(whole.responses)
    width = max(map(len, whole.responses))
    try:
        scores = torch.as_tensor(given).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError):
        return Failure(INVALID, f"{result!r:.80}")
    if scores.shape not in ((rows,), (rows, width)):
        return Failure(INVALID, f"the shape {tuple(scores.shape)} for responses of the shape {(rows, width)}")
    if uneven := [name for name, values in extras.items() if len(values) != rows]:
        return Failure(INVALID, f"{len(extras[uneven[0]])} values of {uneven[0]!r} for {rows} responses")
    verdicts = []
    for row, tokens in enumerate(whole.responses):
        verdict = to_verdict(
            {name: values[row] for name, values in extras.items()} | {"score": scores[row].sum().item()}
        )
        if isinstance(verdict, dict) and scores.ndim == 2 and scores[row, : len(tokens) - 1].any():
            verdict[TOKEN_SCORES] = scores[row, : len(tokens)].tolist()
        verdicts.append(verdict)
    return verdicts
