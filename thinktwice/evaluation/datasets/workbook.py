"""Read the sheets of an xlsx file, with each cell as Excel displays it."""

import re
from collections.abc import Iterator
from datetime import datetime, time
from functools import cached_property
from typing import Any, BinaryIO

from openpyxl import load_workbook
from openpyxl.cell.read_only import EMPTY_CELL

# Excel stores a carriage return as _x000D_, and the literal text _x000D_ as _x005F_x000D_.
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|FFF[EF]|005F(?=_x[0-9A-Fa-f]{4}_))_")


class WorkbookReader:
    """Streams the rows of `file`. A formula is read as its stored value.

    Attributes:
        sheet_names: The names of the worksheets.
        uncomputed_cells: By sheet, the address of the first formula that has no stored value.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._values = load_workbook(file, read_only=True, data_only=True)
        self.sheet_names: list[str] = [sheet.title for sheet in self._values.worksheets]
        self.uncomputed_cells: dict[str, str] = {}

    def read_lines(self, name: str) -> Iterator[tuple[int, list[Any]]]:
        """Yield the number and the values of each row of the sheet `name`."""
        formula_rows = self._iterate_formula_rows(name)
        for number, row in _iterate_rows(self._values[name]):
            # Only a second, slower parse tells such a formula from a blank cell that has a style.
            indexes = [index for index, cell in enumerate(row) if _has_no_stored_value(cell)]
            if indexes and name not in self.uncomputed_cells:
                formulas = next(cells for other, cells in formula_rows if other == number)
                for index in indexes:
                    if formulas[index].data_type == "f":
                        self.uncomputed_cells.setdefault(name, formulas[index].coordinate)
            yield number, list(map(_get_displayed_value, row))

    @cached_property
    def _formulas(self) -> Any:
        return load_workbook(self._file, read_only=True)

    def _iterate_formula_rows(self, name: str) -> Iterator[tuple[int, Any]]:
        yield from _iterate_rows(self._formulas[name])


def _iterate_rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which hides rows.
    return enumerate(sheet.rows, 1)


def _has_no_stored_value(cell: Any) -> bool:
    return cell is not EMPTY_CELL and cell.value is None and cell.data_type == "n"


def _get_displayed_value(cell: Any) -> Any:
    """Return a workbook cell's value as its number format displays it."""
    value = cell.value
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), value)
    if isinstance(value, datetime) and value.time() == time():
        return value.date()
    if type(value) not in (int, float):
        return value
    # A percent sign in quotes or after a backslash is only a label, and scales nothing.
    pattern = re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    if "%" in pattern:
        return f"{value * 100:.15g}%"
    if isinstance(value, int) and pattern.startswith("00") and "." not in pattern:
        return str(value).zfill(pattern.count("0"))
    return float(f"{value:.15g}") if isinstance(value, float) else value
