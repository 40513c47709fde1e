"""Fits an atlas to a corpus."""

from collections.abc import Iterable, Mapping

from vortex_rs._core.files import StrPath
from vortex_rs._core.warn import warn
from vortex_rs.atlas._distributed import (
    NO_ROWS,
    Atlas,
    AtlasConfig,
    Fitting,
    MaxNorm,
    Starts,
    Sums,
    check_config,
    checked_max_norm,
    finds_prefixes,
    has_own_rope_base,
    with_default_rope_base,
)
from vortex_rs.shards._corpus import find_corpus
from vortex_rs.shards._counts import count_and_sample
from vortex_rs.shards._errors import ShardError, error_context
from vortex_rs.shards._holdout import pieces_with_holdout, with_holdout
from vortex_rs.shards._matching import for_fit, token_list
from vortex_rs.shards._origins import common_provenance
from vortex_rs.shards._paths import Paths
from vortex_rs.shards._runner import Progress, Runner, open_runner
from vortex_rs.shards._score import evaluate
from vortex_rs.shards._shard import Shard


def fit(
    inputs: Paths,
    *,
    config: AtlasConfig | None = None,
    key: str | None = None,
    token_ids: StrPath | None = None,
    max_norm: MaxNorm = "auto",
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
        config: By default `AtlasConfig()`. If it sets no `rope_base`, the fit uses the base that
            the files record.
        key: The name of the activations, in files with several float arrays.
        token_ids: A file with the token ids of all shards' rows, in order. They are used in place
            of any ids in the shards.
        max_norm: Which rows of huge norm to leave out, as in `fit_atlas`. If there are any, the
            files are read twice.
        holdout: Keeps this share of whole sequences out of the fit, the same ones in every run, and
            evaluates the atlas on them. The result is `atlas.held_out`.
        scheduler: The address of a Dask scheduler whose workers see the files at the same paths.
        workers: Starts this many local Dask workers instead.
        progress: Called as `progress(items, length, label)` for each pass over the files. It must
            yield the items, and may show a progress bar.
        exclude_tokens: Leaves these tokens' rows out of the fit. Other rows keep their positions.
        row_arrays: The role of each array whose name does not show it, such as
            `{"valid": "mask", "is_pad": "padding", "labels": "ignore"}`.
        check_origin: False allows files of different models, layers or hooks, or both raw and
            cleaned files. In `score`, `apply` and `report`, False allows files that differ in
            those ways from the files that the atlas was fitted on.
    """
    excluded, max_norm = token_list(exclude_tokens), checked_max_norm(max_norm)
    shards = find_corpus(inputs, key, token_ids, row_arrays).with_rows()
    provenance = common_provenance(shards, check_origin).fields()
    config = AtlasConfig() if config is None else check_config(config)
    if not has_own_rope_base(config):
        config = with_default_rope_base(config, _rope_base_of(shards))
    shards = for_fit(shards, config, excluded)
    if holdout:
        shards = with_holdout(shards, holdout)
    with open_runner(scheduler, workers, progress) as runner:
        is_counted = config.token_frequency_degree or config.token_effects
        has_ids = all(shard.has("token_ids") for shard in shards)
        counts, starts = None, Starts()
        if is_counted and has_ids:
            counts, starts = count_and_sample(runner, shards, with_starts=finds_prefixes(config))
        fitting = Fitting(config, counts, starts, shards[0].layout.dims, max_norm)
        _sum_all(runner, "Fitting", shards, fitting)
        if fitting.start_again():
            _sum_all(runner, "Fitting without outliers", shards, fitting)
        fitted = fitting.finish().with_provenance(**provenance, excluded_tokens=excluded or None)
        if holdout:
            found = evaluate(runner, fitted, shards)
            fitted = fitted.with_provenance(holdout=float(holdout), held_out=found)
            if found is None:
                warn(f"the holdout {NO_ROWS}")
    return fitted.atlas


def _rope_base_of(shards: list[Shard]) -> float | None:
    """The rotary base that the shards record, or None if none of them records one."""
    found: dict[float, Shard] = {}
    for shard in shards:
        if "rope_base" in shard.metadata:
            with error_context(shard.path):
                found.setdefault(float(shard.metadata["rope_base"]), shard)
    if len(found) > 1:
        listed = " and ".join(f"{base:g} in {shard.path}" for base, shard in found.items())
        raise ShardError(f"the files record different rotary bases, {listed}; give --rope-base")
    return next(iter(found), None)


def _sum_all(runner: Runner, label: str, shards: list[Shard], fitting: Fitting) -> None:
    for index, sums in enumerate(runner.map(label, _sum, shards, fitting)):
        with error_context(shards[index].path):
            fitting.add(sums)


def _sum(shard: Shard, fitting: Fitting) -> Sums:
    sums = fitting.start()
    for piece, held in pieces_with_holdout(shard):
        with error_context(shard.path, piece.first_row):
            sums.add(piece.batch(held))
    return sums.packed()
