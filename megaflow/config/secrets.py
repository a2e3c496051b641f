"""Find the secrets in a config, so that they stay out of run folders and logs."""

import dataclasses
import os
import re
from collections.abc import Iterator
from typing import Any

from megaflow.config.schema import Config

_SURE_NAME = re.compile(
    r"((api|access|secret|private)[_-]?key|secret|passw(or)?d|credential|authorization"
    r"|(^|[_-])(hf|hub|github|api|auth|access|bearer|session)[_-]?token)s?$",
    re.IGNORECASE,
)
# `eos_token` and `prompt_key` are no secrets, so under these names the value has to look like one.
_LIKELY_NAME = re.compile(r"(^|[_-])(key|token|auth)s?$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(Bearer )?(sk-[\w-]+|(?=.*\d)(?=.*[a-zA-Z])[\w.+/=-]{20,})")
_PLACEHOLDERS = ("", "empty", "none", "???")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&#\s]+)")
# A shorter value, such as "none", would be found inside any text.
_SHORTEST_SEARCHED = 8


def is_secret(name: str, text: str) -> bool:
    if _SURE_NAME.search(name):
        return text.lower() not in _PLACEHOLDERS
    return bool(_LIKELY_NAME.search(name) and _RANDOM_TEXT.fullmatch(text))


def secret_variables() -> dict[str, str]:
    """Return the environment variables that hold secrets, by value."""
    long_enough = ((name, value) for name, value in os.environ.items() if len(value) >= _SHORTEST_SEARCHED)
    return {value: name for name, value in long_enough if is_secret(name, value)}


def secrets_in(name: str, text: str) -> list[str]:
    """Find the secrets in a value that has this name."""
    found = [value for value in secret_variables() if value in text]
    in_url = _URL_PASSWORD.findall(text) + [
        value for key, value in _URL_PARAMETER.findall(text) if is_secret(key, value)
    ]
    return list(dict.fromkeys(found + in_url)) or [text] * is_secret(name, text)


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
    elif type(value) in (str, int):
        yield from secrets_in(name, str(value))
