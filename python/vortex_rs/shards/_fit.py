"""Fits an atlas to a corpus."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Literal

from vortex_rs import _checks
from vortex_rs._files import StrPath
from vortex_rs._warn import warn
from vortex_rs.atlas._bulk import (
    NO_ROWS,
    Atlas,
    AtlasConfig,
    Fitting,
    Sums,
    check_config,
    has_own_rope_base,
    with_default_rope_base,
)
from vortex_rs.shards._corpus import find
from vortex_rs.shards._counts import count_corpus
from vortex_rs.shards._errors import ShardError, blaming
from vortex_rs.shards._holdout import marked_pieces, with_holdout
from vortex_rs.shards._matching import for_fit, token_list
from vortex_rs.shards._origins import common_origin
from vortex_rs.shards._outliers import Histogram, norms_of, without_outliers
from vortex_rs.shards._paths import Paths
from vortex_rs.shards._runner import Progress, Runner, running
from vortex_rs.shards._score import evaluate
from vortex_rs.shards._shard import Shard


def fit(
    inputs: Paths,
    *,
    config: AtlasConfig | None = None,
    key: str | None = None,
    token_ids: StrPath | None = None,
    max_norm: float | Literal["auto"] | None = "auto",
    holdout: float | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    exclude_tokens: Iterable[int] | None = None,
    row_arrays: Mapping[str, str] | None = None,
    check_origin: bool = True,
) -> Atlas:
    """Fits an atlas to files of activations, in memory that does not grow with their size.

    Args:
        inputs: Files or folders of safetensors, .npy, .npz, .pt or Arrow. Each file holds
            (sequences, length, dims) or (rows, dims) activations, perhaps ragged or with a head
            axis, and may hold the row arguments of `fit_atlas`.
        config: By default `AtlasConfig()`. Unless it is given a rotary base, it takes the one that
            the files record.
        key: The name of the activations, in files with several float arrays.
        token_ids: A file with the ids of all shards' rows, in order, in place of their own.
        max_norm: Leaves out rows whose norm is over this many times the median, except at sink
            positions.
        holdout: Keeps this share of whole sequences out of the fit, the same ones in every run, and
            evaluates the atlas on them. The result is `atlas.held_out`.
        scheduler: The address of a Dask scheduler whose workers see the files at the same paths.
        workers: Starts this many local Dask workers instead.
        progress: Called as `progress(items, length, label)` for each pass; yields the items.
        exclude_tokens: Leaves these tokens' rows out of the fit. They keep their positions.
        row_arrays: The role of each array whose name does not tell it, such as
            `{"valid": "mask", "is_pad": "padding", "labels": "ignore"}`.
        check_origin: False allows files of different models, layers or hooks, or both raw and
            cleaned ones. In `score`, `apply` and `report`, it allows files unlike the atlas's own.
    """
    excluded = token_list(exclude_tokens)
    shards = find(inputs, key, token_ids, row_arrays).with_rows()
    origin = common_origin(shards, check_origin)
    config = AtlasConfig() if config is None else check_config(config)
    if not has_own_rope_base(config):
        config = with_default_rope_base(config, _rope_base_of(shards))
    if max_norm == "auto":
        max_norm = None
    if max_norm is not None:
        max_norm = _checks.finite("max_norm", max_norm, 0.0, above=True)
    shards = for_fit(shards, config, excluded)
    if holdout:
        shards = with_holdout(shards, holdout)
    with running(scheduler, workers, progress) as runner:
        is_counted = config.token_frequency_degree or config.token_effects
        has_ids = all(shard.has("token_ids") for shard in shards)
        counts = count_corpus(runner, shards) if is_counted and has_ids else None
        fitting, limit = Fitting(config, counts, shards[0].layout.dims), None
        if max_norm is not None:
            limit = max_norm * _norms(runner, "Measuring norms", shards, config).median
        for index, sums in enumerate(runner.map("Fitting", _sum, shards, fitting, limit)):
            with blaming(shards[index].path):
                fitting.add(sums)
        fitted = fitting.finish().with_source(
            **origin,
            excluded_tokens=excluded or None,
            outlier_threshold=limit if limit is not None and math.isfinite(limit) else None,
        )
        if holdout:
            found = evaluate(runner, fitted, shards)
            fitted = fitted.with_source(holdout=float(holdout), held_out=found)
            if found is None:
                warn(f"the holdout {NO_ROWS}")
    return fitted.atlas


def recorded_rope_base(
    inputs: Paths, *, key: str | None = None, row_arrays: Mapping[str, str] | None = None
) -> float | None:
    """The rotary base that `harvest` recorded in these files, or None if it recorded none."""
    return _rope_base_of(find(inputs, key, row_arrays=row_arrays).shards)


def _rope_base_of(shards: list[Shard]) -> float | None:
    found: dict[float, Shard] = {}
    for shard in shards:
        if "rope_base" in shard.metadata:
            with blaming(shard.path):
                found.setdefault(float(shard.metadata["rope_base"]), shard)
    if len(found) > 1:
        listed = " and ".join(f"{base:g} in {shard.path}" for base, shard in found.items())
        raise ShardError(f"the files record different rotary bases, {listed}; give --rope-base")
    return next(iter(found), None)


def _norms(runner: Runner, label: str, shards: list[Shard], config: AtlasConfig) -> Histogram:
    return functools.reduce(Histogram.merged, runner.map(label, _measure, shards, config))


def _measure(shard: Shard, config: AtlasConfig) -> Histogram:
    total = Histogram()
    for piece, held in marked_pieces(shard):
        with blaming(shard.path, piece.first_row):
            total = total.merged(Histogram.of(norms_of(piece.batch(held), config)))
    return total


def _sum(shard: Shard, fitting: Fitting, limit: float | None) -> Sums:
    sums = fitting.start()
    for piece, held in marked_pieces(shard):
        with blaming(shard.path, piece.first_row):
            sums.add(without_outliers(piece.batch(held), fitting.config, limit))
    return sums.packed()
