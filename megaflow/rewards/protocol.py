"""The part of verl's interface that reward managers are written to: its batch type and its base classes."""

import asyncio
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaflow.rewards.verdicts import WholeBatch


@dataclass
class DataProto:
    """An index gives one row, without the batch's dimension. A slice gives a batch."""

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
    return lambda manager: _named(manager, name)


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


def _named(manager: Any, name: str) -> Any:
    manager.registered_name = name
    return manager


def _padded(rows: list[list[int]], pad: int, side: str) -> tuple[Tensor, Tensor]:
    tokens = [torch.tensor(row, dtype=torch.long) for row in rows]
    masks = [torch.ones_like(row) for row in tokens]
    padded = torch.nn.utils.rnn.pad_sequence
    return padded(tokens, True, pad, side), padded(masks, True, 0, side)
