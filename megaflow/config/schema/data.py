"""The keys under `data`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

REST_SOLVED = "rest_solved"


@dataclass(frozen=True)
class DataConfig:
    train_files: Any = key(
        None, "The run trains on these [files](data-files.md). Give a path, a glob or a list", read_by=["generate"]
    )
    val_files: Any = key(None, "The run validates on these files. Without any, there is no validation")
    path: Any = key(
        None,
        "[`generate` and `eval`](generate-and-eval.md) read these files. Give a path, a glob or a list",
        read_by=["generate", "eval"],
    )
    output_path: str | None = key(None, "`generate` or `eval` writes this file", read_by=["generate", "eval"])
    prompt_key: str = key("prompt", "This [column](data.md#columns) holds the prompt", read_by=["generate", "eval"])
    reward_fn_key: str = key("data_source", "This column names the row's data source", read_by=["generate", "eval"])
    data_source_key: str | None = key(
        None,
        "This is `reward_fn_key` under the name that verl's evaluation gives it",
        unset="`data.reward_fn_key`",
        read_by=["generate", "eval"],
    )
    reward_model_key: str = key(
        "reward_model", "This struct column holds the field `ground_truth`", read_by=["generate", "eval"]
    )
    ground_truth_key: str | None = key(
        None, "This column holds the ground truth", unset="inside `data.reward_model_key`", read_by=["generate", "eval"]
    )
    train_batch_size: int = count(
        1024, "Each step draws this many prompts or examples. An epoch's incomplete last batch is dropped"
    )
    gen_batch_size: int | None = count(
        None,
        "Each attempt of dynamic sampling draws this many prompts. It has to be a multiple of `train_batch_size`",
        unset="`data.train_batch_size`",
    )
    max_prompt_length: int = count(
        512, "A prompt may have this many tokens, with its chat template", read_by=["generate"]
    )
    max_response_length: int = count(
        512,
        "A response is cut off at this many tokens. In an episode, the tools' replies count too",
        read_by=["generate", "eval"],
    )
    filter_overlong_prompts: bool = key(
        False, "Rows that are too long are dropped and counted. Otherwise `truncation` decides", read_by=["generate"]
    )
    truncation: str = key(
        "error",
        "A row that is too long is cut on this side. With `error`, the file is refused",
        among=("error", "left", "right", "middle"),
        read_by=["generate"],
    )
    shuffle: bool = key(True, "Each epoch has a new random order, which follows from `trainer.seed`")
    train_max_samples: int = key(
        -1, "Only this many training rows are used, chosen at random if `shuffle` is on. At -1 or 0, all are", least=-1
    )
    val_max_samples: int = key(-1, "Only this many validation rows are used, chosen in the same way", least=-1)
    source_weights: dict[str, Any] = key(
        {}, "Data sources are drawn in these [proportions](mixes.md#weights), such as `{gsm8k:3,math:1}`"
    )
    curriculum: str | None = key(
        None,
        "This [chooses the prompts](mixes.md#curricula) by their earlier results. It is `rest_solved`, or your own as "
        "`FILE.py:NAME`",
    )
    rest_turns: int = count(2, "Under `rest_solved`, a solved prompt misses this many of its turns", most=100)
    apply_chat_template_kwargs: dict[str, Any] = key(
        {}, "The chat template gets these arguments, such as `enable_thinking`", read_by=["generate", "eval"]
    )
    response_key: str | None = key(
        None,
        "This column holds the response",
        unset="`responses`; in training `completion`, `response` or `answer`",
        read_by=["generate", "eval"],
    )
    messages_key: str = key("messages", "In `sft`, this column holds a whole conversation")
    prompt_dict_keys: tuple[str, ...] | None = key(
        None, "These names lead to an example's prompt inside a struct column"
    )
    response_dict_keys: tuple[str, ...] | None = key(
        None, "These names lead to an example's response inside a struct column"
    )
    text_as_chat: bool | None = key(
        None,
        "A prompt of plain text, and an example's response, go through the chat template",
        unset="only in `sft`, unless the response's column is `completion`",
        read_by=["generate", "eval"],
    )
    max_length: int = count(
        1024, "In flows that do not sample, an example's prompt and response may have this many tokens together"
    )
