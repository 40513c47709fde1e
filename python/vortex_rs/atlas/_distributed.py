"""The atlas's private interface for work in pieces, which `shards` and the packages above it use.

A corpus is read as many batches, in many processes. So this offers statistics that can be summed
anywhere and merged, and tells what row arrays a fitted atlas needs from a file.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from vortex_rs._core.arrays import Array
from vortex_rs._core.files import StrPath
from vortex_rs.atlas._atlas import Atlas, fingerprint
from vortex_rs.atlas._bins import even_bins
from vortex_rs.atlas._blocks.base import Setup, finds_prefixes
from vortex_rs.atlas._blocks.prefixes import Shared
from vortex_rs.atlas._config import (
    AtlasConfig,
    check_config,
    check_effects_size,
    has_own_rope_base,
    with_default_rope_base,
)
from vortex_rs.atlas._design import nuisance_design
from vortex_rs.atlas._evaluation import Evaluation, Measurement
from vortex_rs.atlas._file import FORMAT, check_replaceable
from vortex_rs.atlas._fitter import AtlasFitter
from vortex_rs.atlas._identity import Digest, ModelIdentity, public_name
from vortex_rs.atlas._outliers import NO_LIMITS, MaxNorm, checked_max_norm, norms_of
from vortex_rs.atlas._provenance import Provenance
from vortex_rs.atlas._rows import MAX_POSITION, Activations, Batch, Selection
from vortex_rs.atlas._score import NO_ROWS, scored_rows
from vortex_rs.atlas._starts import Starts
from vortex_rs.atlas._stats import combine
from vortex_rs.atlas._tokens import Vocabulary, count_tokens

__all__ = [
    "FORMAT",
    "MAX_POSITION",
    "NO_ROWS",
    "Atlas",
    "AtlasConfig",
    "Batch",
    "Digest",
    "Evaluation",
    "Fitted",
    "Fitting",
    "MaxNorm",
    "Measurement",
    "ModelIdentity",
    "Provenance",
    "Selection",
    "Starts",
    "Sums",
    "Vocabulary",
    "check_config",
    "check_replaceable",
    "checked_max_norm",
    "combine",
    "count_tokens",
    "even_bins",
    "finds_prefixes",
    "has_own_rope_base",
    "nuisance_design",
    "public_name",
    "row_norms",
    "with_default_rope_base",
]


def row_norms(x: Array, rows: Selection) -> Array:
    """The norm of each of the selected rows of `x`."""
    return norms_of(Activations(x), rows)


class Sums:
    """Sufficient statistics of one shard's rows."""

    def __init__(self, fitter: AtlasFitter) -> None:
        self._fitter = fitter

    def add(self, batch: Batch) -> None:
        if len(batch.real):
            self._fitter._add(batch)

    def packed(self) -> Self:
        """Drops the vocabulary's tables, which can be larger than the sums, before they are sent.

        No more rows can be added afterwards.
        """
        self._fitter._with_setup(Setup(self._fitter.config))
        return self


class Fitting:
    """A fit whose rows are summed in any number of processes, and merged in one.

    The first pass over the rows finds their median norm. If it also finds outliers, `start_again`
    begins a second pass, which leaves them out.
    """

    def __init__(
        self,
        config: AtlasConfig,
        token_counts: Array | None,
        starts: Starts,
        dims: int,
        max_norm: MaxNorm,
    ) -> None:
        """`starts` is a sample of the corpus's sequences, in which to find shared prefixes."""
        self._limits = NO_LIMITS
        self._total = AtlasFitter(config, token_counts, max_norm=max_norm)._emptied(NO_LIMITS)
        self._setup = self._total._setup
        vocabulary = self._setup.vocabulary
        self._total._shared = starts.shared(vocabulary, Shared()) if vocabulary else Shared()
        if self._setup.effect_tokens is not None:
            check_effects_size(len(self._setup.effect_tokens), dims)

    def start(self) -> Sums:
        """Empty sums, for one shard."""
        return Sums(self._total._emptied(self._limits))

    def add(self, sums: Sums) -> None:
        """Merges one shard's sums, which must not be used again."""
        self._total.merge(sums._fitter._with_setup(self._setup))

    def start_again(self) -> bool:
        """After the first pass: whether a second is needed. If so, the sums so far are dropped."""
        if limits := self._total._limits_for_second_pass():
            self._limits, self._total = limits, self._total._emptied(limits)
        return limits is not None

    def finish(self) -> "Fitted":
        return Fitted(self._total.finish())


@dataclass(frozen=True)
class Fitted:
    """A fitted atlas, with the parts of it that other packages need but that are not public."""

    atlas: Atlas

    @classmethod
    def of(cls, atlas: Atlas | StrPath) -> "Fitted":
        return cls(atlas if isinstance(atlas, Atlas) else Atlas.load(atlas))

    @property
    def dims(self) -> int:
        return len(self.atlas.per_dim_absorbed)

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.atlas)

    @property
    def provenance(self) -> Provenance:
        return self.atlas._provenance

    def with_provenance(self, **fields: Any) -> "Fitted":
        return Fitted(replace(self.atlas, _provenance=replace(self.provenance, **fields)))

    @property
    def uses_tokens(self) -> bool:
        """Whether the atlas needs each row's token id, or else its log frequency."""
        return self.atlas._model.uses_tokens

    @property
    def vocabulary(self) -> Vocabulary | None:
        """The log frequency of each token id, if the fit had token counts."""
        return self.atlas._blocks.frequency.vocabulary

    @property
    def has_counts(self) -> bool:
        """Whether the atlas can find a log frequency from a token id."""
        return self.vocabulary is not None

    @property
    def position_range(self) -> tuple[int, int]:
        """The lowest and highest position among the regression's rows."""
        return self.atlas._blocks.position.fitted

    @property
    def log_frequency_range(self) -> tuple[float, float] | None:
        """The lowest and highest log frequency of the fit, or None with no frequency block."""
        spread = self.atlas._blocks.frequency.spread
        return None if spread is None else (spread.low, spread.high)

    @property
    def uses_covariates(self) -> bool:
        return bool(self.atlas._blocks.covariates.width)

    def measure(self, batch: Batch, vocabulary: Vocabulary | None) -> Measurement | None:
        """The sums behind an `Evaluation`, or None if there are no rows.

        `vocabulary` gives the tokens' frequencies if the atlas has no counts of its own.
        """
        return self.atlas._measure(batch, vocabulary)

    def kept_rows(self, batch: Batch) -> Selection:
        """The rows of `Atlas.keep_mask`, for a batch that excludes the excluded tokens already."""
        return scored_rows(self.atlas._model, self.atlas._without_outliers(batch))

    def clean(self, batch: Batch) -> tuple[Batch, Array]:
        """The batch with its outliers and shared prefixes excluded, and its activations with the
        used rows cleaned."""
        self.atlas._model.check(batch, batch.used)
        batch = self.atlas._without_outliers(batch)
        batch = batch.using(self.atlas._blocks.prefixes.others(batch, batch.used))
        return batch, self.atlas._model.apply(batch, batch.used, -1.0)
