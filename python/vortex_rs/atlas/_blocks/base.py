"""What the fitter, the atlas and its file ask of a block."""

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
    """What a fit knows before it has seen a row."""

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


class Block(ABC):
    """One immutable part of the prediction. An atlas has every block, and some may be off."""

    @property
    def width(self) -> int:
        """The number of its design columns."""
        return 0

    @abstractmethod
    def check(self, batch: Batch, rows: Selection) -> None:
        """Raises unless it can predict these rows."""

    @abstractmethod
    def describe(self, design: Design, batch: Batch) -> None:
        """Adds its terms to `design`."""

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
    """A block of design columns. Any rows define one, and two merge as their rows do."""

    # What an error calls these columns.
    label: ClassVar[str]
    # Whether a row's token id, where it has one, decides them.
    follows_token: ClassVar[bool] = False

    @classmethod
    @abstractmethod
    def width_for(cls, batch: Batch, config: AtlasConfig) -> int:
        """Raises if the batch lacks what `config` needs."""

    @classmethod
    @abstractmethod
    def of(cls, batch: Batch, rows: Selection, setup: Setup) -> Self:
        """The block of these rows, of which there is at least one."""

    def merged(self, other: Self, share: float) -> Self:
        """The block of both sets of rows, of which `other` holds this `share`."""
        return self

    def with_setup(self, setup: Setup) -> Self:
        """The block with this setup's tables in place of its own."""
        return self

    def converted(self, moments: _native.Moments, first: int, new: Self) -> _native.Moments:
        """`moments` with this block's columns, which start at `first`, changed into `new`'s."""
        return moments

    def by_token(self, ids: Array) -> list[Array | None]:
        """For each column: its values for these tokens if the block `follows_token`, else None."""
        return [None] * self.width
