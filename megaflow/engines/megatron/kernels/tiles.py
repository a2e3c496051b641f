"""How a kernel divides a matrix among its programs."""

from typing import NamedTuple

import triton


class KernelTile(NamedTuple):
    """The rows and columns that one program works on at a time. Triton needs both to be powers of two."""

    rows: int
    columns: int

    @classmethod
    def of(cls, width: int, elements: int) -> "KernelTile":
        """Return a tile of that many elements: a stretch of one wide row, or several narrow rows."""
        columns = min(triton.next_power_of_2(width), elements)
        return cls(elements // columns, columns)

    def grid(self, rows: int, width: int = 1) -> tuple[int, int]:
        """Return the programs that cover a matrix. Without a width, each program walks along its rows by itself."""
        return triton.cdiv(rows, self.rows), triton.cdiv(width, self.columns)
