"""Read the rows of JSONL and JSON files."""

import itertools
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from megaflow.data.read.formats import (
    MOST_ARRAY_BYTES,
    MOST_NESTING,
    MOST_ROW_BYTES,
    TOO_DEEP,
    TOO_LARGE,
    is_too_deep,
    open_text,
    utf8_size,
)
from megaflow.errors import UserError

_SURELY_SMALL = MOST_ROW_BYTES // 4  # a character takes at most four bytes
_SURELY_SHALLOW = 2 * MOST_NESTING  # a level takes two brackets
_STRING_OR_SIGN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{},]')


def read_json(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Read one array, or one object a line, under either suffix: `datasets` writes lines to .json."""
    name = str(path)
    with open_text(path) as file:
        is_first = True
        for number, line in enumerate(iter(partial(file.readline, MOST_ROW_BYTES + 1), ""), 1):
            text = line.strip()
            if is_first and text.startswith("["):
                yield from _array_rows(_whole_array(line, file, name), name, number)
                return
            origin = f"{name}, line {number}"
            if len(line) > _SURELY_SMALL and utf8_size(line.removesuffix("\n")) > MOST_ROW_BYTES:
                raise UserError(f"{origin}: {TOO_LARGE}")
            if not text:
                continue
            is_first = False
            try:
                row = json.loads(text)
            except json.JSONDecodeError as error:
                indent = len(line) - len(line.lstrip())
                raise _invalid(error, f"{origin}, column {indent + error.colno}") from None
            except RecursionError:
                raise UserError(f"{origin}: {TOO_DEEP}") from None
            except ValueError as error:  # such as a number with more digits than Python reads
                raise UserError(f"{origin}: cannot read this JSON: {error}") from None
            if type(row) is not dict or (len(text) > _SURELY_SHALLOW and is_too_deep([row])):
                raise _unfit(row, origin)
            yield origin, row


def _whole_array(beginning: str, file: IO[str], name: str) -> str:
    parts = []
    size = 0
    for part in itertools.chain([beginning], iter(partial(file.read, 1 << 24), "")):
        parts.append(part)
        size += utf8_size(part)
        if size > MOST_ARRAY_BYTES:
            raise UserError(
                f"{name} is one JSON array of more than the limit of {MOST_ARRAY_BYTES >> 30} GiB; "
                "save it as JSONL, which is read a row at a time"
            )
    return "".join(parts)


def _array_rows(text: str, name: str, first_line: int) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        raise _invalid(error, f"{name}, line {first_line + error.lineno - 1}, column {error.colno}") from None
    except RecursionError:
        raise UserError(f"{name}, row {_first_too_deep(text)}: {TOO_DEEP}") from None
    except ValueError as error:
        raise UserError(f"{name}: cannot read this JSON: {error}") from None
    may_have_large_row = utf8_size(text) > MOST_ROW_BYTES
    for number, row in enumerate(rows, 1):
        origin = f"{name}, row {number}"
        if type(row) is not dict or is_too_deep([row]):
            raise _unfit(row, origin)
        if may_have_large_row and utf8_size(json.dumps(row, ensure_ascii=False)) > MOST_ROW_BYTES:
            raise UserError(f"{origin}: {TOO_LARGE}")
        yield origin, row


def _invalid(error: json.JSONDecodeError, place: str) -> UserError:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    message = f"{place}: not valid JSON near {near!r} ({error.msg})"
    if error.doc == "{":
        message += "; the file should hold one object a line, or one array of objects"
    return UserError(message)


def _first_too_deep(array: str) -> int:
    """Return the number of an array's first row that is nested too deeply. `json` gives up without a position."""
    number = 1
    depth = 0
    for token in _STRING_OR_SIGN.finditer(array):
        if token[0] in "[{":
            depth += 1
        elif token[0] in "]}":
            depth -= 1
        elif token[0] == "," and depth == 1:
            number += 1
        if depth > 1 + MOST_NESTING:
            break
    return number


def _unfit(row: Any, origin: str) -> UserError:
    if is_too_deep([row]):
        return UserError(f"{origin}: {TOO_DEEP}")
    return UserError(f"{origin}: a row should be a JSON object, not {row!r:.40}")
