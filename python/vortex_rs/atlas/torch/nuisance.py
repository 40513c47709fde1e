"""An atlas's prediction as a torch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vortex_rs._core.pickles import State, current_state, with_version
from vortex_rs._core.tensors import check_memory
from vortex_rs._migrations.atlas import nuisance_state
from vortex_rs.atlas import _design
from vortex_rs.atlas._blocks.base import design_of
from vortex_rs.atlas._model import Model
from vortex_rs.atlas._rows import Batch
from vortex_rs.atlas.torch import terms


class Nuisance(nn.Module):
    """The prediction that `Atlas.transform` subtracts. `Atlas.to_torch` makes this module."""

    like: Tensor

    def __init__(self, model: Model, beyond: str) -> None:
        if beyond not in ("error", "clamp"):
            raise ValueError(f'beyond is {beyond!r}; expected "error" or "clamp"')
        super().__init__()
        position, batch = model.blocks.position, _no_rows(model)
        self.seen = position.seen if position.width and beyond == "error" else None
        self.gaps = position.refused_gaps
        self.n_covariates = model.blocks.covariates.width
        self.refuses_frequency = not model.uses_tokens and bool(model.blocks.frequency.degree)
        # An empty buffer that follows `to`. The result takes its dtype and device.
        self.register_buffer("like", torch.empty(0, dtype=torch.float32), persistent=False)

        design, start = design_of(model.blocks, batch), position.width
        self.waves = terms.Waves(design.waves, model.constant, model.slopes[:start], position.gaps)
        self.terms = nn.ModuleList()
        for term in design.dense:
            if isinstance(term, _design.Powers):
                self.terms.append(terms.Powers(term, own := model.slopes[start:][: term.degree]))
            else:
                own = model.slopes[start:][: term.columns.shape[-1]]
                self.terms.append(terms.Given(term.name, own))
            start += len(own)
        for lookup in sorted(design.lookups, key=lambda lookup: lookup.replaces):
            if lookup.pairs is not None:
                self.terms.append(terms.PairLookup(lookup, lookup.pairs))
                continue
            [key] = (name for name, value in vars(batch).items() if value is lookup.index.keys)
            self.terms.append(terms.Lookup(lookup, key))

    def __getstate__(self) -> State:
        """The terms' classes are private, so a pickle holds each term's kind and attributes."""
        module = super().__getstate__()  # type: ignore[no-untyped-call]
        children = module["_modules"] = dict(module["_modules"])
        own = [children.pop("waves"), *children.pop("terms")]
        return with_version({"module": module, "terms": [terms.to_plain(term) for term in own]})

    def __setstate__(self, state: State) -> None:
        state = current_state(self, state, nuisance_state)
        super().__setstate__(state["module"])  # type: ignore[no-untyped-call]
        self.waves, *others = (terms.from_plain(*term) for term in state["terms"])
        self.terms = nn.ModuleList(others)
        self.terms.training = self.training

    def forward(
        self, token_ids: Any, positions: Any, covariates: Any = None, log_frequency: Any = None
    ) -> Tensor:
        """Gives (..., dims). The arguments broadcast, and one that the atlas lacks may be None.

        Args:
            token_ids: (...) integers. An unknown one counts as the rarest token.
            positions: (...) integers.
            covariates: (..., columns).
            log_frequency: (...), in place of the frequency of `token_ids`.
        """
        rows: terms.Rows = {}
        for name, value in (("token_ids", token_ids), ("positions", positions)):
            if value is not None:
                rows[name] = self._integers(name, value)
        if log_frequency is not None:
            if self.refuses_frequency:
                raise ValueError("log_frequency is given, but the fit had no frequency")
            rows["log_frequency"] = self._tensor("log_frequency", log_frequency)
        shape = _broadcast({name: value.shape for name, value in rows.items()})
        if covariates is not None:
            rows["covariates"] = columns = self._covariates(
                self._tensor("covariates", covariates), shape
            )
            shape = _broadcast({"the other arguments": shape, "covariates": columns.shape[:-1]})
        if self.seen is not None:
            (low, high), places = self.seen, terms.required(rows, "positions")
            reason = f'the fit saw only positions {low} to {high}; see beyond="clamp"'
            _refuse((places < low) | (places > high), "positions", places, reason)
            for low, high in self.gaps:
                reason = f'the fit had no rows at positions {low} to {high}; see beyond="clamp"'
                _refuse((places >= low) & (places <= high), "positions", places, reason)

        total: Tensor = self.waves(rows)
        for term in self.terms:
            total = term(total, rows)
        # Always a copy, so that changing the result cannot change a table.
        total = total.expand(*shape, total.shape[-1])
        return total.to(self.like.dtype, copy=True, memory_format=torch.contiguous_format)

    def _tensor(self, name: str, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            check_memory(name, value)
            return value.to(self.like.device)
        # Through NumPy, so that Python's floats stay float64.
        return torch.tensor(np.asarray(value)).to(self.like.device)

    def _integers(self, name: str, value: Any) -> Tensor:
        tensor = self._tensor(name, value)
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected integers")
        tensor = tensor.long()
        _refuse(tensor < 0, name, tensor, "it cannot be negative")
        return tensor

    def _covariates(self, given: Tensor, shape: torch.Size) -> Tensor:
        is_one_column = self.n_covariates == 1 and given.shape == shape
        columns = given[..., None] if is_one_column or not given.ndim else given
        if columns.shape[-1] != self.n_covariates:
            raise ValueError(
                f"covariates has shape {tuple(given.shape)}; expected (..., {self.n_covariates})"
            )
        return columns


def _no_rows(model: Model) -> Batch:
    """An empty batch with the row arguments that the model takes.

    Blocks describe their terms only for a batch, and this one lets them do so without data.
    """
    frequency, columns = model.blocks.frequency, model.blocks.covariates.width
    has_ids = frequency.vocabulary is not None or not frequency.width
    return Batch(
        np.empty((0, len(model.constant))),
        np.empty(0, np.int64) if has_ids else None,
        np.empty(0, np.int64),
        None if has_ids else np.empty(0),
        np.empty((0, columns)) if columns else None,
        None,
    )


def _broadcast(shapes: dict[str, torch.Size]) -> torch.Size:
    try:
        return torch.Size(torch.broadcast_shapes(*shapes.values()))
    except RuntimeError as error:
        listed = " and ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"the shapes of {listed} do not broadcast") from error


def _refuse(bad: Tensor, name: str, values: Tensor, reason: str) -> None:
    if torch.compiler.is_compiling():
        # A graph cannot branch on values, but it can hold this check.
        torch._assert_async(~bad.any(), f"{name} is out of range: " + reason.replace('"', "'"))
    elif not bad.is_meta and bad.any():
        raise ValueError(f"{name} has {int(values[bad][0])}; {reason}")
