"""The keys under `data`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

REST_SOLVED = "rest_solved"


@dataclass(frozen=True)
class DataConfig:
    train_files: Any = key(None, "A path, glob or list", read_by=["generate"])
    val_files: Any = key(None, "Likewise. Without validation files there is no validation")
    path: Any = key(
        None,
        "The input of [`generate` and `eval`](generate-and-eval.md): a path, glob or list",
        read_by=["generate", "eval"],
    )
    output_path: str | None = key(None, "The file that `generate` or `eval` writes", read_by=["generate", "eval"])
    prompt_key: str = key("prompt", "The prompt's [column](data.md#columns)", read_by=["generate", "eval"])
    reward_fn_key: str = key("data_source", "The data source's column", read_by=["generate", "eval"])
    data_source_key: str | None = key(
        None, "The same, as verl's evaluation spells it", unset="`data.reward_fn_key`", read_by=["generate", "eval"]
    )
    reward_model_key: str = key(
        "reward_model", "The struct column that holds `ground_truth`", read_by=["generate", "eval"]
    )
    ground_truth_key: str | None = key(
        None, "The ground truth's column", unset="inside `data.reward_model_key`", read_by=["generate", "eval"]
    )
    train_batch_size: int = count(1024, "Prompts or examples a step. An epoch's incomplete last batch is dropped")
    gen_batch_size: int | None = count(
        None, "Prompts an attempt of dynamic sampling; a multiple of the batch", unset="`data.train_batch_size`"
    )
    max_prompt_length: int = count(512, "In tokens, after templating", read_by=["generate"])
    max_response_length: int = count(
        512, "The most tokens to sample; an episode's tools' replies count too", read_by=["generate", "eval"]
    )
    filter_overlong_prompts: bool = key(
        False, "Drop and count overlong rows, instead of refusing the file", read_by=["generate"]
    )
    truncation: str = key(
        "error", "Where to cut an overlong row", among=("error", "left", "right", "middle"), read_by=["generate"]
    )
    shuffle: bool = key(True, "A new order each epoch, from `trainer.seed`")
    train_max_samples: int = key(
        -1, "Keep so many training rows, chosen at random if `shuffle` is on; -1 or 0 keeps all", least=-1
    )
    val_max_samples: int = key(-1, "Keep so many validation rows, chosen in the same way", least=-1)
    source_weights: dict[str, Any] = key(
        {}, "Each data source's weight in a [mix](mixes.md#weights), as `{gsm8k:3,math:1}`"
    )
    curriculum: str | None = key(
        None, "What [chooses the prompts](mixes.md#curricula): `rest_solved`, or `FILE.py:NAME`"
    )
    rest_turns: int = count(2, "How many of its turns a solved prompt misses under `rest_solved`", most=100)
    apply_chat_template_kwargs: dict[str, Any] = key(
        {}, "Arguments of the chat template, such as `enable_thinking`", read_by=["generate", "eval"]
    )
    response_key: str | None = key(
        None,
        "The response's column",
        unset="`responses`; in training `completion`, `response` or `answer`",
        read_by=["generate", "eval"],
    )
    messages_key: str = key("messages", "The column of a whole conversation, for `sft`")
    prompt_dict_keys: tuple[str, ...] | None = key(None, "The path to an example's prompt inside a struct column")
    response_dict_keys: tuple[str, ...] | None = key(None, "The path to an example's response inside a struct column")
    text_as_chat: bool | None = key(
        None,
        "Put a plain-text prompt, and an example's response, through the chat template",
        unset="only in `sft`, unless the response's column is `completion`",
        read_by=["generate", "eval"],
    )
    max_length: int = count(1024, "Tokens of an example, prompt and response together, in flows that do not sample")
