"""The error for a fault in one row. The extension raises it too."""

from typing import Any, Self

_MESSAGE_PARTS = ("_before", "_after")


class RowError(ValueError):
    """A fault in one row of an array. Rows are numbered through the leading axes in C order."""

    def __init__(self, before: str, row: int, after: str = "") -> None:
        super().__init__(f"{before} row {row}{after}")
        self._before, self.row, self._after = before, row, after

    def at(self, row: int) -> Self:
        """The same error with another row number, for a caller that passed only some rows."""
        return type(self)(self._before, row, self._after)

    def __reduce__(self) -> tuple[Any, ...]:
        """This class is private, so it pickles as the `ValueError` that users catch."""
        public = {name: value for name, value in vars(self).items() if name not in _MESSAGE_PARTS}
        return ValueError, self.args, public
