"""The kinds of term in `atlas._design`, as modules that add themselves to a prediction."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs._core.pickles import State
from vortex_rs.atlas import _design
from vortex_rs.atlas._blocks.prefixes import MAX_PAIRS, pair_codes
from vortex_rs.atlas._config import MAX_VOCABULARY
from vortex_rs.atlas._gaps import Gaps, outside_gaps

# The row arguments that the caller gave, by name.
Rows = dict[str, Tensor]
MAX_TABLE = 1 << 30


def required(rows: Rows, name: str) -> Tensor:
    if name not in rows:
        raise ValueError(f"{name} is missing, and this atlas needs it")
    return rows[name]


class _Float64Tables(nn.Module):
    """A module whose tables stay float64 when it is cast to another dtype.

    The regression's terms can be huge and cancel, as those of a timestamp and the intercept do. On
    Apple's GPUs, which lack float64, the tables become float32.
    """

    def __init__(self, **tables: Array) -> None:
        super().__init__()
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.float64))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(table: Tensor) -> Tensor:
            if fn(table.new_empty(0, dtype=torch.float32)).device.type == "mps":
                return fn(table.float().view(torch.int32)).view(torch.float32)
            bits = torch.int64 if table.dtype == torch.float64 else torch.int32
            return fn(table.view(bits)).view(table.dtype)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        return self


class Waves(_Float64Tables):
    """The intercept and the Fourier terms, summed for each position."""

    table: Tensor

    def __init__(
        self, waves: _design.Waves | None, constant: Array, slopes: Array, gaps: Gaps
    ) -> None:
        low, high = (0, 0) if waves is None else waves.bounds
        if (high - low + 1) * len(constant) > MAX_TABLE:
            raise ValueError(
                f"a table of positions {low:,} to {high:,} by {len(constant):,} dims is past the "
                f"limit of {MAX_TABLE:,} values; use transform"
            )
        places = outside_gaps(np.arange(low, high + 1), gaps)
        every = _design.Waves(() if waves is None else waves.angles, places)
        columns = _native.design_matrix(_design.Design(every), high - low + 1)[:, 1:]
        super().__init__(table=constant + columns @ slopes)
        self.low, self.high, self.is_constant = low, high, waves is None

    def forward(self, rows: Rows) -> Tensor:
        if self.is_constant:
            return self.table[0]
        places = required(rows, "positions").clamp(self.low, self.high) - self.low
        return nn.functional.embedding(places, self.table)


class Powers(_Float64Tables):
    """Powers of `log_frequency`, or else of the log frequency of `token_ids`."""

    values: Tensor
    slopes: Tensor

    def __init__(self, powers: _design.Powers, slopes: Array) -> None:
        self.has_values = powers.keys is not None
        # The last value stands for every unknown token.
        super().__init__(values=np.r_[powers.values, -np.inf].clip(*powers.bounds), slopes=slopes)
        self.bounds, self.mean, self.scale = powers.bounds, powers.mean, powers.sd and 1 / powers.sd

    def forward(self, total: Tensor, rows: Rows) -> Tensor:
        if self.has_values and "log_frequency" not in rows:
            values = _entries(self.values, required(rows, "token_ids"))
        else:
            values = required(rows, "log_frequency").to(self.slopes.dtype).clamp(*self.bounds)
        powers = [(values - self.mean) * self.scale]
        for _ in range(1, len(self.slopes)):
            powers.append(powers[-1] * powers[0])
        return total + torch.stack(powers, -1) @ self.slopes


class Given(_Float64Tables):
    """The terms of the user's covariates."""

    slopes: Tensor

    def __init__(self, name: str, slopes: Array) -> None:
        super().__init__(slopes=slopes)
        self.name = name

    def forward(self, total: Tensor, rows: Rows) -> Tensor:
        return total + required(rows, self.name).to(self.slopes.dtype) @ self.slopes


class Lookup(nn.Module):
    """A table of token effects, which are added, or of sink means, which replace the prediction."""

    entries: Tensor
    table: Tensor

    def __init__(self, lookup: _design.Lookup, key: str) -> None:
        super().__init__()
        self.key, self.replaces = key, lookup.replaces
        # The last entry stands for every later key.
        self.register_buffer("entries", torch.tensor(np.r_[lookup.index.entries, -1]))
        self.register_buffer("table", torch.tensor(lookup.table[0], dtype=torch.float32))

    def forward(self, total: Tensor, rows: Rows) -> Tensor:
        entries = _entries(self.entries, required(rows, self.key))
        found, has_entry = nn.functional.embedding(entries.clamp(min=0), self.table), entries >= 0
        if self.replaces:
            return torch.where(has_entry[..., None], found, total)
        return total + torch.where(has_entry[..., None], found, 0)


class PairLookup(nn.Module):
    """The means of the rows of shared prefixes, which replace the prediction."""

    codes: Tensor
    table: Tensor

    def __init__(self, lookup: _design.Lookup, pairs: Array) -> None:
        super().__init__()
        self.register_buffer("codes", torch.tensor(pair_codes(*pairs.T)))
        self.register_buffer("table", torch.tensor(lookup.table[0], dtype=torch.float32))

    def forward(self, total: Tensor, rows: Rows) -> Tensor:
        positions, ids = required(rows, "positions"), required(rows, "token_ids")
        entries, has_entry = find_pairs(self.codes, positions, ids)
        found = nn.functional.embedding(entries, self.table)
        return torch.where(has_entry[..., None], found, total)


def find_pairs(codes: Tensor, positions: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    """An index into the `pair_codes` for each row, and whether the row has that pair."""
    # The clamps keep the codes from overflowing.
    own = positions.clamp(max=MAX_PAIRS) * MAX_VOCABULARY + token_ids.clamp(max=MAX_VOCABULARY)
    entries = torch.bucketize(own.contiguous(), codes).clamp(max=len(codes) - 1)
    return entries, (_entries(codes, entries) == own) & (token_ids < MAX_VOCABULARY)


# Pickles hold these names, and the attributes of these classes.
_KINDS = {"waves": Waves, "powers": Powers, "given": Given, "lookup": Lookup, "pairs": PairLookup}


def to_plain(term: nn.Module) -> tuple[str, State]:
    [kind] = (kind for kind, each in _KINDS.items() if isinstance(term, each))
    return kind, term.__getstate__()


def from_plain(kind: str, state: State) -> Any:
    term: nn.Module = object.__new__(_KINDS[kind])
    term.__setstate__(state)
    return term


def _entries(table: Tensor, keys: Tensor) -> Tensor:
    # `table[keys]` would read a 0-d tensor as a Python number, which cannot be compiled.
    return nn.functional.embedding(keys.clamp(0, len(table) - 1), table[:, None])[..., 0]
