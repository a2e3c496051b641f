"""A model's tokenizer, and the tokens that end its responses."""

import json
from typing import Any

from megaflow.errors import UserError
from megaflow.models.hub import Model


def load_tokenizer(model: Model, key: str, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    if not any(model.folder.glob("tokenizer*")):  # transformers would make up an empty one
        raise UserError(f"{key}: {model.folder} has no tokenizer files")
    try:
        return AutoTokenizer.from_pretrained(model.folder, trust_remote_code=trust_remote_code, mistral_format=False)
    except (OSError, ValueError) as error:
        raise UserError(f"{key}: cannot load the tokenizer in {model.folder}: {error}") from None


def stop_tokens(model: Model, tokenizer: Any) -> tuple[int, ...]:
    """Return every id that the tokenizer or either config calls the end, and those that end a turn."""
    files = [path for name in ("config.json", "generation_config.json") if (path := model.folder / name).exists()]
    declared = [tokenizer.eos_token_id, *(json.loads(path.read_bytes()).get("eos_token_id") for path in files)]
    declared += model.turn_ends
    return tuple(
        sorted({token for ids in declared if ids is not None for token in (ids if isinstance(ids, list) else [ids])})
    )
