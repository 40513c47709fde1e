"""Fits an atlas to a corpus."""

import copy
import math
import warnings
from dataclasses import replace

from vortex_rs import _checks
from vortex_rs._arrays import Array
from vortex_rs._files import StrPath
from vortex_rs.atlas._atlas import Atlas
from vortex_rs.atlas._config import DEFAULT_ROPE_BASE, AtlasConfig, check_config, check_effects_size
from vortex_rs.atlas._fitter import AtlasFitter
from vortex_rs.atlas._score import NO_ROWS
from vortex_rs.atlas._source import Source
from vortex_rs.atlas._tokens import Chosen
from vortex_rs.shards._corpus import find
from vortex_rs.shards._counts import count_corpus
from vortex_rs.shards._errors import ShardError, blaming
from vortex_rs.shards._holdout import marked_pieces, with_holdout
from vortex_rs.shards._outliers import Histogram, OutlierWarning, norms_of, without_outliers
from vortex_rs.shards._paths import Paths
from vortex_rs.shards._runner import Progress, Runner, running
from vortex_rs.shards._score import evaluate
from vortex_rs.shards._shard import Shard

_SAMPLE_EVERY = 37
_Partial = tuple[AtlasFitter, Histogram]


def fit(
    inputs: Paths,
    *,
    config: AtlasConfig | None = None,
    key: str | None = None,
    token_ids: StrPath | None = None,
    max_norm: float | None = None,
    holdout: float | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Atlas:
    """Fits an atlas to files of activations, in memory that does not grow with their size.

    Args:
        inputs: Files or folders of safetensors, .npy, .npz, .pt or Arrow. Each file holds
            (sequences, length, dims) or (rows, dims) activations, and may hold token ids, a mask
            and positions.
        config: By default `AtlasConfig()`, with the rotary base that the files record.
        key: The name of the activations, in files with several float arrays.
        token_ids: A file with the ids of all shards' rows, in order, in place of their own.
        max_norm: Leaves out rows whose norm is over this many times the median, except at sink
            positions. Without it, rows that dominate the variance give an `OutlierWarning`.
        holdout: Keeps this share of whole sequences out of the fit, the same ones in every run, and
            evaluates the atlas on them. The result is `atlas.held_out`.
        scheduler: The address of a Dask scheduler whose workers see the files at the same paths.
        workers: Starts this many local Dask workers instead.
        progress: Called as `progress(items, length, label)` for each pass; yields the items.
    """
    shards = find(inputs, key, token_ids)
    if config is None:
        config = AtlasConfig(rope_base=rope_base_of(shards) or DEFAULT_ROPE_BASE)
    check_config(config)
    if max_norm is not None:
        max_norm = _checks.finite("max_norm", max_norm, 0.0, above=True)
    if holdout:
        shards = with_holdout(shards, holdout)
    with running(scheduler, workers, progress) as runner:
        empty, limit = AtlasFitter(config, _token_counts(runner, shards, config)), None
        if max_norm is not None:
            norms = runner.reduce("Measuring norms", _measure, shards, Histogram.merged, config)
            limit = max_norm * norms.median
        fitter, sample = runner.reduce("Fitting", _fit_shard, shards, _merge, empty, limit)
        atlas, body = fitter.finish(), None if fitter._tally is None else fitter._tally.body
        # Measuring every row costs half as much as the fit, so it waits for a sign of outliers.
        if limit is None and body is not None and not sample.accounts_for(body.moments):
            norms = runner.reduce(
                "Looking for outliers", _measure, shards, Histogram.merged, config
            )
            if message := norms.warning(body.moments):
                warnings.warn(message, OutlierWarning, stacklevel=2)
        threshold = limit if limit is not None and math.isfinite(limit) else None
        source = replace(_source_of(shards), outlier_threshold=threshold)
        if holdout:
            found = evaluate(runner, replace(atlas, _source=source), shards)
            source = replace(source, holdout=float(holdout), held_out=found)
            if found is None:
                warnings.warn(f"the holdout {NO_ROWS}", stacklevel=2)
    return replace(atlas, _source=source)


def recorded_rope_base(inputs: Paths, *, key: str | None = None) -> float | None:
    """The rotary base that `harvest` recorded in these files, or None if it recorded none."""
    return rope_base_of(find(inputs, key))


def rope_base_of(shards: list[Shard]) -> float | None:
    found: dict[float, Shard] = {}
    for shard in shards:
        if "rope_base" in shard.metadata:
            with blaming(shard.path):
                found.setdefault(float(shard.metadata["rope_base"]), shard)
    if len(found) > 1:
        listed = " and ".join(f"{base:g} in {shard.path}" for base, shard in found.items())
        raise ShardError(f"the files record different rotary bases, {listed}; give --rope-base")
    return next(iter(found), None)


def _token_counts(runner: Runner, shards: list[Shard], config: AtlasConfig) -> Array | None:
    having = [shard for shard in shards if shard.has_ids]
    if config.token_effects and not having:
        raise ShardError(
            f"{shards[0].path} has no token ids, which token effects need; see --token-ids"
        )
    if not having or not (config.token_frequency_degree or config.token_effects):
        return None
    for shard in shards:
        if not shard.has_ids:
            raise ShardError(f"{shard.path} has no token ids, but {having[0].path} has")
    counts = count_corpus(runner, shards)
    if counts is not None and config.token_effects:
        chosen = Chosen.commonest(counts, config.token_effects)
        check_effects_size(len(chosen), shards[0].entry.shape[-1])
    return counts


def _source_of(shards: list[Shard]) -> Source:
    """The model and the layer, each if all shards record the same."""
    models, layers = ({s.metadata.get(name) for s in shards} for name in ("model", "layer"))
    model, layer = (found.pop() if len(found) == 1 else None for found in (models, layers))
    return Source(model, int(layer) if layer and layer.isdecimal() else None)


def _measure(shard: Shard, config: AtlasConfig) -> Histogram:
    total = Histogram()
    for piece, held in marked_pieces(shard):
        with blaming(shard.path, piece.first_row):
            total = total.merged(Histogram.of(norms_of(piece.batch(held), config)))
    return total


def _fit_shard(shard: Shard, empty: AtlasFitter, limit: float | None) -> _Partial:
    fitter, seen = copy.copy(empty), Histogram()
    for piece, held in marked_pieces(shard):
        with blaming(shard.path, piece.first_row):
            batch = without_outliers(piece.batch(held), fitter.config, limit)
            if limit is None:
                seen = seen.merged(Histogram.of(norms_of(batch, fitter.config, _SAMPLE_EVERY)))
            if len(batch.real):
                fitter._add(batch)
    return fitter, seen


def _merge(a: _Partial, b: _Partial) -> _Partial:
    return copy.copy(a[0]).merge(b[0]), a[1].merged(b[1])
