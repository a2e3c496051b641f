"""Read the rows of CSV and TSV files. A cell stays the text that it is, and an empty one is None."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from megaflow.data.bounds import TOO_LARGE, utf8_size
from megaflow.data.formats import format_of, open_text
from megaflow.data.limits import MOST_ROW_BYTES
from megaflow.data.literals import decode_literal
from megaflow.errors import UserError

# The columns that hold lists or dicts, with how a cell begins that can be nothing else.
_OBJECT = re.compile(r"\s*\{")
_STRUCTURED = {
    "extra_info": _OBJECT,
    "metadata": _OBJECT,
    "reward_model": _OBJECT,
    "responses": re.compile(r"""\s*\[\s*['"]"""),
}
_BRACKET = re.compile(r"\s*[\[{]")
_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}


def read_csv(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    separator = "\t" if format_of(path) == ".tsv" else ","
    with open_text(path, newline="") as file:
        records = _records(file, str(path), separator)
        first = next(records, None)
        if first is None:
            return
        header_origin, header = first
        names = _column_names(header, header_origin)
        # pandas leaves its index unnamed, before the other columns. Spreadsheets save empty columns after them.
        first_named = next(index for index, cell in enumerate(header) if cell.strip())
        unnamed = [names[index] for index in range(first_named, len(names)) if not header[index].strip()]
        structured = [name for name in names if name in _STRUCTURED]
        for origin, cells in records:
            if len(cells) != len(names):
                raise UserError(
                    f"{origin}: the row has {len(cells)} cell(s), but the header has {len(names)} "
                    f"({', '.join(names):.80}); the first line should name every column, and a cell that holds "
                    f"{_SEPARATORS[separator]} or line breaks needs double quotes around it"
                )
            if cells == header and len(names) > 1:
                raise UserError(f"{origin}: the header is repeated; remove it, or give the joined files as a list")
            row: dict[str, Any] = {name: cell or None for name, cell in zip(names, cells, strict=True)}
            for name in unnamed:
                if row.pop(name) is not None:
                    raise UserError(
                        f"{origin}: cell {names.index(name) + 1} has a value, but the header ({header_origin}) gives "
                        "its column no name; the first line should name every column, with no title above it"
                    )
            for name in structured:
                row[name] = _decoded(row[name], name, origin)
            yield origin, row


def _records(file: IO[str], name: str, separator: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the cells of each record that has any, with the line on which it begins."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
    origin = f"{name}, line 1"
    size = 0
    has_header = False

    def lines() -> Iterator[str]:
        nonlocal size
        for line in iter(partial(file.readline, MOST_ROW_BYTES + 1), ""):
            size += utf8_size(line)
            if size > MOST_ROW_BYTES:
                raise UserError(f"{origin}: {TOO_LARGE}")
            if not has_header:
                _check_header_line(line, separator, origin)
            yield line

    reader = csv.reader(lines(), delimiter=separator, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                has_header = True
                yield origin, cells
            origin = f"{name}, line {reader.line_num + 1}"
            size = 0
    except csv.Error as error:
        raise UserError(
            f"{origin}: a quoted cell does not end where it should ({error}); a cell that begins with a double quote "
            "must end with one, and those within it are doubled"
        ) from None


def _check_header_line(line: str, separator: str, origin: str) -> None:
    if "\0" in line:
        raise UserError(f"{origin}: the header is not UTF-8 text, and may be UTF-16; save the file as UTF-8")
    if separator in line or not line.strip():
        return
    for other, called in _SEPARATORS.items():
        if other in line:
            raise UserError(
                f"{origin}: the header's names are separated by {called}; "
                "a .csv file should have commas, and a .tsv file tabs"
            )


def _column_names(header: list[str], origin: str) -> list[str]:
    names = [cell.strip() or f"Unnamed: {index}" for index, cell in enumerate(header)]  # as pandas calls them
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"{origin}: the header has {count} columns named {name!r:.80}; rename all but one")
    return names


def _decoded(cell: str | None, column: str, origin: str) -> Any:
    if cell is None or not _BRACKET.match(cell):
        return cell
    is_surely_structured = _STRUCTURED[column].match(cell)
    if column == "responses" and not is_surely_structured:
        return [] if cell == "[]" else cell  # one response, which may well be "[1, 2]"
    try:
        return decode_literal(cell)
    except UserError as error:
        raise UserError(f"{origin}: in column {column!r}, {error}") from None
    except ValueError as error:
        if is_surely_structured:
            raise UserError(f"{origin}: column {column!r} is not valid JSON ({error}): {cell!r:.80}") from None
        return cell
