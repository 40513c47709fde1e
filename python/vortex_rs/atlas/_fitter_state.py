"""A fitter's contents as the plain data that its pickle holds."""

from dataclasses import asdict
from typing import NamedTuple, Self

from vortex_rs._core.pickles import State
from vortex_rs._native import GroupSums, Histogram, Moments
from vortex_rs.atlas import _groups
from vortex_rs.atlas._blocks import COLUMNS
from vortex_rs.atlas._blocks.base import Setup
from vortex_rs.atlas._blocks.offsets import OffsetSums
from vortex_rs.atlas._blocks.prefixes import Prefixes
from vortex_rs.atlas._file import Stored
from vortex_rs.atlas._means import KeyedMeans
from vortex_rs.atlas._outliers import OutlierRule
from vortex_rs.atlas._stats import Layout, Stratum, SufficientStats
from vortex_rs.atlas._tokens import EffectVocabulary, Vocabulary


class FitterState(NamedTuple):
    setup: Setup
    rule: OutlierRule
    stats: SufficientStats | None
    token_sums: GroupSums | None

    def to_plain(self) -> State:
        setup = self.setup
        return {
            "config": setup.config,
            "token_log_frequency": setup.vocabulary and setup.vocabulary.log_frequency,
            "effect_token_ids": None if setup.effect_tokens is None else setup.effect_tokens.ids,
            "outlier_rule": asdict(self.rule),
            "stats": self.stats and _plain_stats(self.stats, setup),
            "token_sums": self.token_sums and _groups.as_arrays(self.token_sums),
        }

    @classmethod
    def from_plain(cls, state: State) -> Self:
        log_frequency, effect_ids = state["token_log_frequency"], state["effect_token_ids"]
        setup = Setup(
            state["config"],
            None if log_frequency is None else Vocabulary(log_frequency),
            None if effect_ids is None else EffectVocabulary(effect_ids),
        )
        return cls(
            setup,
            OutlierRule(**state["outlier_rule"]),
            state["stats"] and _restored_stats(state["stats"], setup),
            state["token_sums"] and _groups.from_arrays(**state["token_sums"]),
        )


def _plain_stats(stats: SufficientStats, setup: Setup) -> State:
    def plain(stratum: Stratum) -> State:
        stored = Stored.joined(block.stored() for block in stratum.blocks.values())
        [norms] = stratum.norms.__getnewargs__()
        moments, offsets = stratum.moments.__getnewargs__(), asdict(stratum.offsets)
        return stored._asdict() | {"moments": moments, "norms": norms, "offsets": offsets}

    # The vocabulary's tables are stored once, and not with each stratum's blocks.
    strata = stats.with_setup(Setup(setup.config)).strata
    return {
        "layout": asdict(stats.layout),
        "seen_positions": stats.seen,
        "strata": {number: plain(stratum) for number, stratum in strata.items()},
        "sinks": {position: sink.__getnewargs__() for position, sink in stats.sinks.items()},
        "prefixes": stats.prefixes.stored().arrays,
    }


def _restored_stats(state: State, setup: Setup) -> SufficientStats:
    def restored(plain: State) -> Stratum:
        stored = Stored(plain["fields"], plain["arrays"])
        blocks = {name: kind.restored(setup.config, stored) for name, kind in COLUMNS.items()}
        tables = {name: KeyedMeans(**table) for name, table in plain.get("offsets", {}).items()}
        moments, norms = Moments(*plain["moments"]), Histogram(plain["norms"])
        return Stratum(blocks, moments, norms, OffsetSums(**tables))

    return SufficientStats(
        Layout(**state["layout"]),
        state["seen_positions"],
        {number: restored(plain) for number, plain in state["strata"].items()},
        {position: Moments(*sink) for position, sink in state["sinks"].items()},
        Prefixes.restored(setup.config, Stored({}, state.get("prefixes", {}))),
    ).with_setup(setup)
