"""Find the secrets in a config, so that they stay out of run folders and logs."""

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from megaflow.config.schema import Config

# `token` counts only as a credential's name: `eos_token` and `max_tokens` are no secrets.
_NAME = re.compile(
    r"(api|access|secret|private)[_-]?key$|secret$|passw(or)?d$|credentials?$|authorization$|^token$"
    r"|(^|[_-])(hf|hub|github|api|auth|access|bearer|session)[_-]?token$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
# A shorter value, such as "none", would be found inside any text.
_SHORTEST_SEARCHED = 8


def secret_variables() -> dict[str, str]:
    """The environment variables that hold secrets, by value."""
    return {
        value: name
        for name, value in os.environ.items()
        if len(value) >= _SHORTEST_SEARCHED and (_NAME.search(name) or name.endswith(("_TOKEN", "_KEY")))
    }


def secrets_in(name: str, text: str) -> list[str]:
    """Of a value under that name."""
    found = [value for value in secret_variables() if value in text]
    return found or ([text] if text and _NAME.search(name) else _URL_PASSWORD.findall(text))


def scrubbed(text: str, config: Config) -> str:
    for secret in (*_secrets("", dataclasses.asdict(config)), *secret_variables()):
        if len(secret) >= _SHORTEST_SEARCHED:
            text = text.replace(secret, "***")
    return text


def _secrets(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(name, item)
    elif isinstance(value, str):
        yield from secrets_in(name, value)
