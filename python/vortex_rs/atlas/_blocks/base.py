"""The interface that every block offers to the fitter, the atlas and the atlas file."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from numpy.typing import ArrayLike

from vortex_rs import _native
from vortex_rs._core.arrays import Array
from vortex_rs.atlas._config import AtlasConfig, check_config
from vortex_rs.atlas._design import Design
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._rows import Batch, Selection
from vortex_rs.atlas._tokens import EffectVocabulary, Vocabulary, checked_counts


@dataclass(frozen=True)
class Setup:
    """What a fit knows before it has seen a row: its settings, and tables from the token counts."""

    config: AtlasConfig
    vocabulary: Vocabulary | None = None
    effect_tokens: EffectVocabulary | None = None

    @classmethod
    def of(cls, config: AtlasConfig, token_counts: ArrayLike | None) -> Self:
        check_config(config)
        if token_counts is None:
            return cls(config)
        counts = checked_counts(token_counts)
        effect_tokens = (
            EffectVocabulary.commonest(counts, config.token_effects)
            if config.token_effects
            else None
        )
        return cls(config, Vocabulary.from_counts(counts), effect_tokens)


def finds_prefixes(config: AtlasConfig) -> bool:
    """Whether a fit of token ids looks for shared prefixes. Its atlas must need the ids anyway."""
    uses_ids = config.token_frequency_degree or config.token_effects
    return bool(config.sink_positions == "auto" and config.positional_harmonics and uses_ids)


class Block(ABC):
    """One immutable part of the prediction. An atlas has every block, and some may be off."""

    @property
    def width(self) -> int:
        """The number of the block's design columns."""
        return 0

    @abstractmethod
    def check(self, batch: Batch, rows: Selection) -> None:
        """Raises unless the block can predict these rows."""

    @abstractmethod
    def describe(self, design: Design, batch: Batch) -> None:
        """Adds the block's terms to `design`."""

    @abstractmethod
    def stored(self) -> Stored: ...

    @classmethod
    @abstractmethod
    def restored(cls, config: AtlasConfig, stored: Stored) -> Self: ...


def design_of(blocks: Iterable[Block], batch: Batch) -> Design:
    design = Design()
    for block in blocks:
        block.describe(design, batch)
    return design


class Columns(Block):
    """A block that consists of design columns.

    The columns may depend on the rows, as standardised frequency does. So each set of rows defines
    a block, and when two sets are merged, their blocks are merged too.
    """

    # The name of these columns in error messages.
    label: ClassVar[str]
    # Whether the columns are a function of the token id, when rows come with ids.
    follows_token: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def width_for(cls, batch: Batch, config: AtlasConfig) -> int:
        """The number of columns for this batch. Raises if the batch lacks what `config` needs."""

    @classmethod
    @abstractmethod
    def of(cls, batch: Batch, rows: Selection, setup: Setup) -> Self:
        """The block that these rows define. There must be at least one row."""

    def merged(self, other: Self, share: float) -> Self:
        """The block of both sets of rows. `share` is the fraction of the rows that `other` has."""
        return self

    def with_setup(self, setup: Setup) -> Self:
        """A copy of the block that uses the vocabulary's tables from `setup`."""
        return self

    def converted(self, moments: _native.Moments, first: int, new: Self) -> _native.Moments:
        """Re-expresses `moments` in the columns of `new`. This block's columns start at `first`."""
        return moments

    def by_token(self, ids: Array) -> list[Array | None]:
        """Each column's values for these token ids, or None for a column that ids do not decide."""
        return [None] * self.width
