"""Read the rows of CSV and TSV files. A cell stays the text that it is, and an empty one is None."""

import csv
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from megaflow.config.schema.data import DataConfig
from megaflow.data.read.cells import STRUCTURED_COLUMNS, structured_cell, truth_cell
from megaflow.data.read.columns import KNOWN_COLUMNS, TRUTH_COLUMNS, named_columns, plain_name
from megaflow.data.read.formats import MOST_ROW_BYTES, TOO_LARGE, format_of, open_text, utf8_size
from megaflow.errors import UserError

type Record = tuple[str, list[str]]  # where it begins, and its cells

_SEPARATORS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars"}  # the likeliest first, if a header has two
_ANY_SEPARATOR = re.compile("[\t;,|]")
_MOST_LINES_ABOVE_HEADER = 20
_TOTAL = re.compile(r"\s*((grand |sub)?totals?|sum)\s*:?\s*", re.IGNORECASE)
_STATISTIC = re.compile(r"\s*(average|mean|median|count|min|max)\s*:?\s*", re.IGNORECASE)
_NUMBER = re.compile(r"\s*-?([0-9]{1,20}|[0-9]{1,3}(,[0-9]{3}){1,6})(\.[0-9]{1,20})?\s*")


def read_csv(path: Path, config: DataConfig, has_truths: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row with its place. If the rows have ground truths, a cell of those may spell a list."""
    known = {plain_name(name) for name in (*KNOWN_COLUMNS, *named_columns(config)) if name}
    plain_truths = [plain_name(config.ground_truth_key)] if config.ground_truth_key else TRUTH_COLUMNS
    truths = [*plain_truths, "reward_model.ground_truth"] if has_truths else []
    with open_text(path, newline="") as file:
        lines = iter(partial(file.readline, MOST_ROW_BYTES + 1), "")
        top = list(itertools.islice(lines, _MOST_LINES_ABOVE_HEADER + 1))
        above = _lines_above_header(top, known)
        dialect = _dialect("".join(top[above : above + 1]), path)
        records = _records(itertools.chain(top[above:], lines), str(path), above, dialect)
        if header := next(records, None):
            yield from _rows(header, _without_totals(records), dialect["delimiter"], truths)


def _lines_above_header(lines: list[str], known: Collection[str]) -> int:
    """Count the lines before the first that names a `known` column: a title, an export's details, Excel's `sep=`."""
    rows = {}
    for number, line in enumerate(lines):
        names = [plain_name(cell.strip().strip('"')) for cell in _ANY_SEPARATOR.split(line[:4096])]
        if any(names) and not line.startswith(("sep=", '"sep=')):
            rows[number] = [name in known or name.partition(".")[0] in known for name in names if name]
    for number, are_known in rows.items():
        # As a row of groups' names is, or a detail of the export such as its data source.
        is_above_names = any(len(below) > 1 and all(below) for later, below in rows.items() if later > number)
        if any(are_known) and (sum(are_known) > 2 or not is_above_names):
            return number
    return min(rows, default=0)


def _dialect(header: str, path: Path) -> dict[str, Any]:
    if not _ANY_SEPARATOR.search(header[:4096]):  # one column
        return {"delimiter": "\t" if format_of(path) == ".tsv" else ","}
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    dialect = sniffer.sniff(header[:4096].rstrip("\r\n"), "".join(_SEPARATORS))
    return {"delimiter": dialect.delimiter, "skipinitialspace": dialect.skipinitialspace}


def _records(lines: Iterable[str], name: str, lines_before: int, dialect: dict[str, Any]) -> Iterator[Record]:
    """Yield each record that has any value."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_BYTES))
    origin = f"{name}, line {lines_before + 1}"
    own_lines: list[str] = []
    size = 0

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += utf8_size(line)
            if size > MOST_ROW_BYTES:
                raise UserError(f"{origin}: {TOO_LARGE}")
            own_lines.append(line)
            yield line

    reader = csv.reader(counted(), strict=True, **dialect)
    try:
        for cells in reader:
            if len(own_lines) > 1 and _may_be_several_rows(own_lines, cells, dialect["delimiter"]):
                raise UserError(
                    f"{origin}: a double quote here makes one row of {len(own_lines)} lines, each of which looks like "
                    "a row. If they are, put the cells that have a double quote in double quotes, and double those "
                    "within them. If they are one row, save the file as JSONL"
                )
            if any(map(str.strip, cells)):
                yield origin, cells
            origin = f"{name}, line {lines_before + reader.line_num + 1}"
            own_lines.clear()
            size = 0
    except csv.Error as error:
        raise UserError(
            f"{origin}: a quoted cell does not end where it should ({error}); a cell that begins with a double quote "
            "must end with one, and those within it are doubled"
        ) from None


def _may_be_several_rows(lines: list[str], cells: list[str], separator: str) -> bool:
    """Say whether a quoted cell of several lines could as well come from two stray quotes."""
    filled = [line for line in lines if line.strip()]
    if len(cells) < 2 or any(line.count(separator) != len(cells) - 1 or '""' in line for line in filled):
        return False
    # Prose has commas too, but with a space after them.
    return separator == "\t" or not any(f"{separator} " in line for line in filled)


def _without_totals(records: Iterator[Record]) -> Iterator[Record]:
    """Leave out a last row that only adds up the others, with any further statistics below it."""
    sums: Counter[int] = Counter()
    count = 0
    held: list[Record] = []
    for record in records:
        if held and _is_summary(record[1], _STATISTIC):
            held.append(record)
            continue
        is_total = count > 0 and _is_summary(record[1], _TOTAL)
        for data in held if is_total else [*held, record]:
            yield data
            count += 1
            sums.update(_numbers(data[1]))
        held = [record] if is_total else []
    for origin, cells in held[:1]:
        for column, total in _numbers(cells).items():
            if total != count and not math.isclose(total, sums[column], abs_tol=0.01):
                raise UserError(
                    f"{origin}: this looks like a row of totals, but {cells[column].strip()} is not its column's sum; "
                    "remove the row, or if it is data, move it up"
                )


def _is_summary(cells: list[str], word: re.Pattern[str]) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    first, *others = filled[1:] if len(filled) > 2 and filled[0].isdecimal() else filled  # after a row's number
    return len(cells) > 1 and bool(word.fullmatch(first)) and all(map(_NUMBER.fullmatch, others))


def _numbers(cells: list[str]) -> dict[int, Any]:
    return {column: float(cell.replace(",", "")) for column, cell in enumerate(cells) if _NUMBER.fullmatch(cell)}


def _rows(
    header_record: Record, records: Iterable[Record], separator: str, truth_columns: Collection[str]
) -> Iterator[tuple[str, dict[str, Any]]]:
    header_origin, header = header_record
    names = _column_names(header, header_origin)
    # pandas leaves its index unnamed, before the other columns. Spreadsheets save empty columns after them.
    first_named = next(index for index, cell in enumerate(header) if cell.strip())
    unnamed = [names[index] for index in range(first_named, len(names)) if not header[index].strip()]
    decoders = {name: partial(structured_cell, column=plain_name(name)) for name in names}
    decoders = {name: decode for name, decode in decoders.items() if plain_name(name) in STRUCTURED_COLUMNS}
    decoders |= {name: partial(truth_cell, separator=separator) for name in names if plain_name(name) in truth_columns}
    row_numbers = None
    for origin, cells in records:
        if len(cells) != len(names):
            raise UserError(
                f"{origin}: the row has {len(cells)} cell(s), but the header has {len(names)} "
                f"({', '.join(names):.80}); the header should name every column, and a cell that holds "
                f"{_SEPARATORS[separator]} or line breaks needs double quotes around it"
            )
        if cells == header and len(names) > 1:
            raise UserError(f"{origin}: the header is repeated; remove it, or give the joined files as a list")
        row: dict[str, Any] = {name: cell or None for name, cell in zip(names, cells, strict=True)}
        if row_numbers is None:
            row_numbers = [name for name in names[:first_named] if row[name] is None or row[name].isdecimal()]
        for name in row_numbers:
            del row[name]
        for name in unnamed:
            if row.pop(name) is not None:
                raise UserError(
                    f"{origin}: cell {names.index(name) + 1} has a value, but the header ({header_origin}) gives "
                    "its column no name"
                )
        for name, decode in decoders.items():
            try:
                row[name] = row[name] and decode(row[name])
            except UserError as error:
                raise UserError(f"{origin}: column {name!r} {error}") from None
        yield origin, row


def _column_names(header: list[str], origin: str) -> list[str]:
    names = [cell.strip() or f"Unnamed: {index}" for index, cell in enumerate(header)]  # as pandas calls them
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"{origin}: the header has {count} columns named {name!r:.80}; rename all but one")
    return names
