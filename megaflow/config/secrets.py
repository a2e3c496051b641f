"""Recognise secrets such as API keys, and take them out of text before a model, a file or a terminal gets it.

A process knows the secrets in its environment, and those that `learn_secrets` has found in configs.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import lru_cache
from types import ModuleType
from typing import Any
from urllib.parse import quote, quote_plus

HIDDEN = "***"

_NUMBERED = r"s?([_-]?\d+|_(old|new|alt|backup|dev|test|prod|id))?$"
_SURE_NAME = re.compile(
    r"((api|access|secret|private|subscription|account)[_-]?key|secret|pass(w(or)?d|phrase)|credential|authorization"
    r"|webhook([_-]?url)?"
    r"|(db|sql|pg|redis|smtp|user|admin|proxy)[_-]?(pass|pwd)"
    r"|(^|[_-])(hf|hub|github|api|auth|access|bearer|session)[_-]?token)" + _NUMBERED,
    re.IGNORECASE,
)
# `eos_token` and `prompt_key` are no secrets, so under these names the value has to look like one.
_LIKELY_NAME = re.compile(
    r"((^|[_-])(key|token|auth|jwt|pass|cookie)|[_-]pwd)" + _NUMBERED + "|api_?key_", re.IGNORECASE
)
_ONE_WORD = re.compile(r"[\w.+/=:-]+")
_PLAIN_PART = re.compile(r".{0,4}|[a-zA-Z]{1,20}(\d{1,4}|\d[a-z]{1,8})?")  # as in HuggingFaceH4/gsm8k-500
_FILE = re.compile(r"(/|~/|\./)[\w./-]*\.\w{2,5}")
_WORD = re.compile(r"[a-zA-Z][a-z]{0,9}|\d+")
_PLACEHOLDERS = ("", "empty", "none", "null", "true", "false", "???", HIDDEN)
_ISSUED_KEY = re.compile(r"\b(?:sk|tvly|xox[abp])-[\w-]{16,}|\b(?:hf|gh[opsu]|github_pat)_[a-zA-Z0-9_]{30,}")
_SCHEME = re.compile(r"\b(?:Bearer|Basic) (?=\S{0,200}\d)([\w.+/=-]{8,})")
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:([^/@\s]+)@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]+)=([^&#\s'\"]+)")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]{3,60})['\"]? ?[:=] ?['\"]?(?=[\w.+/=-]{0,200}\d)([\w.+/=-]{8,}+)(?!\()")
# As source code has it: KEY: str = "...", environ["KEY"] = "..." or environ.get("KEY", "...").
_QUOTED = re.compile(r"(?<![\w-])([\w-]{3,60})(?:['\"]?\]?(?:: ?\w+)? *[:=]|['\"],) *['\"]([^'\"\s{}]{6,200})['\"]")

_learned: dict[str, str] = {}  # each secret's name, by its value


def secrets_in(name: str, text: str) -> list[str]:
    """Return the secrets in a value that has this name."""
    found = [secret for secret in known_secrets() if secret in text] + _spelled_out(text)
    if not found and _is_secret(name, text):
        return [text]
    return list(dict.fromkeys(found))


def learn_secrets(tree: Any, name: str = "") -> None:
    """Remember the secrets in nested dicts and lists, such as a config's values or a tool's YAML."""

    def learn(name: str, text: str) -> str:
        whole = [text] if _is_secret(name, text) else []
        _learned.update(dict.fromkeys(filter(_can_be_searched, whole + _spelled_out(text)), name))
        return text

    each_text(tree, learn, name)


def learn_constants(module: ModuleType) -> None:
    """Remember the secrets that a user's file has at its top, such as `API_KEY = "..."`."""
    learn_secrets(
        {name: value for name, value in vars(module).items() if type(value) is str and _is_secret(name, value)}
    )


def known_secrets() -> dict[str, str]:
    """Return the name of each secret that this process knows, by its value."""
    return _learned | _in_environment(tuple(os.environ.items()))


def adopt_secrets(secrets: Mapping[str, str]) -> None:
    """Take over the `known_secrets` of another process."""
    _learned.update(secrets)


def without_secrets[Value](value: Value) -> Value:
    """Return a text, or nested dicts and lists, with the known secrets hidden and all else as it was.

    A password such as `postgres` is left, since a prompt or an answer may well have that word.
    """
    pattern = _any_spelling(tuple(secret for secret in known_secrets() if not _WORD.fullmatch(secret)))
    return _hidden(value, pattern) if pattern else value


def scrubbed(text: str) -> str:
    """Hide the known secrets in an error or a log, and also what only looks like one, such as a key in a URL."""
    quoted = [value for name, value in _QUOTED.findall(text) if _is_secret(name, value)]
    pattern = _any_spelling((*known_secrets(), *_spelled_out(text), *quoted))
    return pattern.sub(HIDDEN, text) if pattern else text


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Keep the known secrets out of all that this process prints, users' code included."""
    with redirect_stdout(_WithoutSecrets(sys.stdout)), redirect_stderr(_WithoutSecrets(sys.stderr)):
        yield


class _WithoutSecrets:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(without_secrets(text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def each_text(tree: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    """Return nested dicts and lists with each text changed. `change` also gets the name that the text stands under."""
    if isinstance(tree, Mapping):
        label = tree.get("name") or tree.get("key")  # as in a list of headers
        names = {"value": label} if isinstance(label, str) else {}
        return {key: each_text(item, change, names.get(key, _last_name(key))) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        # As in [Authorization, VALUE] and [--api-key, VALUE].
        labels = [item if isinstance(item, str) and _SURE_NAME.search(item) else name for item in (name, *tree)]
        return [each_text(item, change, label) for item, label in zip(tree, labels, strict=False)]
    if type(tree) is int and (changed := change(name, str(tree))) != str(tree):  # a password of digits
        return changed
    return change(name, tree) if isinstance(tree, str) else tree


def _last_name(key: Any) -> str:
    return str(key).rpartition(".")[2]


def _is_secret(name: str, text: str) -> bool:
    if _SURE_NAME.search(name):
        return text.lower() not in _PLACEHOLDERS and "${" not in text and not _FILE.fullmatch(text)
    if not (_LIKELY_NAME.search(name) and _ONE_WORD.fullmatch(text)) or text.isdigit():
        return False
    is_plain_name = all(map(_PLAIN_PART.fullmatch, re.split(r"[/_.:-]", text)))
    return text.startswith("sk-") or (len(text) >= 8 and not is_plain_name)


def _spelled_out(text: str) -> list[str]:
    """Return what a text itself marks as secret: a URL's password, a header, or a key of a well-known form."""
    named = _URL_PARAMETER.findall(text) + _ASSIGNMENT.findall(text)
    found = [value for name, value in named if _is_secret(name, value)]
    found += _URL_PASSWORD.findall(text) + _SCHEME.findall(text) + _ISSUED_KEY.findall(text)
    return [value for value in found if value != HIDDEN and "${" not in value]


@lru_cache(maxsize=1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, value in variables:
        # Settings are mostly in the config, so under a likely name any long word counts here.
        is_likely = _LIKELY_NAME.search(name) and re.fullmatch(r"[\w,-]{16,}", value)
        whole = [value, *value.split(",")] if is_likely or _is_secret(name, value) else []
        found |= dict.fromkeys(filter(_can_be_searched, whole + _spelled_out(value)), name)
    return found


def _can_be_searched(secret: str) -> bool:
    """Say whether a secret is long enough to search for. A short word or number would match in any text."""
    return len(secret) >= 8 or (len(secret) >= 6 and not secret.isalpha() and not secret.isdigit())


@lru_cache(maxsize=4)
def _any_spelling(secrets: Iterable[str]) -> re.Pattern[str] | None:
    """Match the secrets as they are, inside a URL or a quotation, and a line at a time, as a log has them."""
    spellings = set()
    for secret in filter(_can_be_searched, secrets):
        spellings |= {secret, quote(secret, errors="replace"), quote_plus(secret, errors="replace")}
        spellings |= {repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        spellings |= {line for line in secret.splitlines() if len(line) >= 16}
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))) if spellings else None


def _hidden(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(HIDDEN, value)
    if isinstance(value, dict):
        return {_hidden(name, pattern): _hidden(item, pattern) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_hidden(item, pattern) for item in value)
    return value
