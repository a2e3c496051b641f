"""The keys under `data`."""

from dataclasses import dataclass
from typing import Any

from megaflow.config.schema.key import count, key

REST_SOLVED = "rest_solved"


@dataclass(frozen=True)
class DataConfig:
    train_files: Any = key(None, "Training [data](data-files.md): a path, a glob or a list")
    val_files: Any = key(None, "Validation data. Without it, there is no validation")
    path: Any = key(None, "Input of [`generate` and `eval`](generate-and-eval.md): a path, a glob or a list")
    output_path: str | None = key(None, "Output file of `generate` and `eval`")
    prompt_key: str = key("prompt", "[Column](data.md#columns) of the prompt")
    reward_fn_key: str = key("data_source", "Column of the data source")
    data_source_key: str | None = key(None, "verl's other name for `reward_fn_key`", unset="`data.reward_fn_key`")
    reward_model_key: str = key("reward_model", "Struct column that has `ground_truth`")
    ground_truth_key: str | None = key(None, "Column of the ground truth", unset="inside `data.reward_model_key`")
    train_batch_size: int = count(1024, "Prompts or examples in a step. An epoch's incomplete last batch is dropped")
    gen_batch_size: int | None = count(
        None,
        "Prompts in one attempt of dynamic sampling: a multiple of `train_batch_size`",
        unset="`data.train_batch_size`",
    )
    max_prompt_length: int = count(512, "Token limit of a prompt, with its chat template")
    max_response_length: int = count(512, "Token limit of a response. In an episode, tool replies count too")
    filter_overlong_prompts: bool = key(False, "Drop and count overlong rows. Otherwise `truncation` applies")
    truncation: str = key(
        "error", "Where an overlong row is cut. `error` refuses the file", among=("error", "left", "right", "middle")
    )
    shuffle: bool = key(True, "Shuffle each epoch, by `trainer.seed`")
    train_max_samples: int = key(-1, "Training rows to use, at random if `shuffle` is on. -1 or 0 means all", least=-1)
    val_max_samples: int = key(-1, "Validation rows to use, chosen in the same way", least=-1)
    source_weights: dict[str, Any] = key(
        {}, "[Proportions](mixes.md#weights) of the data sources, such as `{gsm8k:3,math:1}`"
    )
    curriculum: str | None = key(
        None, "The [curriculum](mixes.md#curricula): `rest_solved`, or your own as `FILE.py:NAME`"
    )
    rest_turns: int = count(2, "Turns that a solved prompt skips under `rest_solved`", most=100)
    apply_chat_template_kwargs: dict[str, Any] = key({}, "Arguments for the chat template, such as `enable_thinking`")
    response_key: str | None = key(
        None, "Column of the response", unset="`responses`; in training `completion`, `response` or `answer`"
    )
    messages_key: str = key("messages", "Column of a whole conversation, in `sft`")
    prompt_dict_keys: tuple[str, ...] | None = key(None, "Path to an example's prompt in a struct column")
    response_dict_keys: tuple[str, ...] | None = key(None, "Path to an example's response in a struct column")
    text_as_chat: bool | None = key(
        None,
        "Apply the chat template to plain-text prompts and to examples' responses",
        unset="only in `sft`, unless the response's column is `completion`",
    )
    max_length: int = count(1024, "Token limit of prompt and response together, in flows that do not sample")
