"""What loading a file has noticed: the columns that nothing reads, and each note with its count and first row."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from megaflow.data.read.columns import Columns

_MOST_SHOWN = 20


@dataclass
class Findings:
    templated: int = 0  # rows
    plain: int = 0
    unread_columns: set[str] = field(default_factory=set)
    counts: Counter[str] = field(default_factory=Counter)
    first_rows: dict[str, str] = field(default_factory=dict)

    def add(self, origin: str, row: Columns, is_templated: bool) -> None:
        self.templated += is_templated
        self.plain += not is_templated
        self.unread_columns.update(name for name in row.values.keys() - row.read if row.values[name] is not None)
        for note in row.notes:
            self.counts[note] += 1
            self.first_rows.setdefault(note, origin)

    def merge(self, later: "Findings") -> None:
        self.templated += later.templated
        self.plain += later.plain
        self.unread_columns |= later.unread_columns
        self.counts += later.counts
        self.first_rows = later.first_rows | self.first_rows

    def lines(self, key: str) -> Iterator[str]:
        if self.unread_columns:
            names = [f"{name!r:.40}" for name in sorted(self.unread_columns)]
            more = f" and {len(names) - _MOST_SHOWN} more" if len(names) > _MOST_SHOWN else ""
            yield f"{key}: nothing reads the column(s) {', '.join(names[:_MOST_SHOWN])}{more}"
        if self.templated and self.plain:
            yield f"{key}: {self.templated:,} row(s) go through the chat template, and {self.plain:,} are plain text"
        for note, count in sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))[:_MOST_SHOWN]:
            yield f"{key}: {note} ({count:,} row(s), first {self.first_rows[note]})"
