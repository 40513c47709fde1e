"""Evaluates an atlas on a corpus."""

import functools
from collections.abc import Mapping

from vortex_rs._core.files import StrPath
from vortex_rs.atlas._distributed import (
    NO_ROWS,
    Atlas,
    Evaluation,
    Fitted,
    Measurement,
    Vocabulary,
    combine,
)
from vortex_rs.shards._corpus import find_corpus
from vortex_rs.shards._counts import count_corpus
from vortex_rs.shards._errors import error_context
from vortex_rs.shards._holdout import pieces_with_holdout
from vortex_rs.shards._matching import for_measuring
from vortex_rs.shards._origins import match_origins
from vortex_rs.shards._paths import Paths
from vortex_rs.shards._runner import Progress, Runner, open_runner
from vortex_rs.shards._shard import Shard


def score(
    atlas: Atlas | StrPath,
    inputs: Paths,
    *,
    key: str | None = None,
    token_ids: StrPath | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    row_arrays: Mapping[str, str] | None = None,
    check_origin: bool = True,
) -> Evaluation:
    """Runs `Atlas.evaluate` on these files, leaving out outliers and excluded tokens as in the fit.

    Args:
        atlas: An atlas, or the path of a saved one. The other arguments are those of `fit`.
    """
    fitted, shards = Fitted.of(atlas), find_corpus(inputs, key, token_ids, row_arrays).with_rows()
    shards = match_origins(fitted.provenance, shards, check_origin)
    with open_runner(scheduler, workers, progress) as runner:
        found = evaluate(runner, fitted, shards)
    if found is None:
        raise ValueError(f"inputs {NO_ROWS}")
    return found


def evaluate(runner: Runner, fitted: Fitted, shards: list[Shard]) -> Evaluation | None:
    """Evaluates on the held-out sequences, or on all if there is no holdout. None if no rows."""
    shards = for_measuring(shards, fitted, counting=True)
    vocabulary = _vocabulary_for(runner, fitted, shards)
    by_value = any(s.has("log_frequency") and "log_frequency" not in s.unused for s in shards)
    parts = runner.map("Scoring", _measure, shards, fitted, vocabulary, by_value)
    found = functools.reduce(_merge, parts)
    return None if found is None else found.evaluation()


def _vocabulary_for(runner: Runner, fitted: Fitted, shards: list[Shard]) -> Vocabulary | None:
    """The corpus's own token frequencies, if the atlas has none to measure frequency with."""
    if fitted.has_counts or fitted.uses_tokens or not all(s.has("token_ids") for s in shards):
        return None
    counts = count_corpus(runner, shards)
    return None if counts is None else Vocabulary.from_counts(counts)


def _measure(
    shard: Shard, fitted: Fitted, vocabulary: Vocabulary | None, by_value: bool
) -> Measurement | None:
    """`by_value` tells tokens apart by log frequency, since some shard has that in place of ids."""
    total, counted, limits = None, fitted.vocabulary, fitted.log_frequency_range
    for piece, held in pieces_with_holdout(shard):
        if held is not None and not held.any():
            continue
        with error_context(shard.path, piece.first_row):
            batch = piece.batch(None if held is None else ~held)
            if by_value and counted and limits and batch.token_ids is not None:
                batch.log_frequency = counted.look_up(batch.token_ids).clip(*limits)
            total = _merge(total, fitted.measure(batch, vocabulary))
    return total


def _merge(a: Measurement | None, b: Measurement | None) -> Measurement | None:
    return combine(a, b, Measurement.merged)
