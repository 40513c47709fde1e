"""Decides which row arrays a fit or an atlas reads, and refuses shards that lack a needed one."""

from collections.abc import Iterable
from dataclasses import replace

from vortex_rs._core import checks
from vortex_rs._core.warn import warn
from vortex_rs.atlas._distributed import AtlasConfig, Fitted
from vortex_rs.shards._corpus import check_width
from vortex_rs.shards._errors import ShardError
from vortex_rs.shards._roles import IGNORE, role_hint
from vortex_rs.shards._shard import Shard

_IDS, _LOG_FREQUENCY = "token_ids", "log_frequency"


def token_list(tokens: Iterable[int] | None) -> tuple[int, ...]:
    if tokens is None:
        return ()
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise TypeError(f"exclude_tokens is {tokens!r}; expected a list of token ids")
    ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    return tuple(sorted({checks.integer("exclude_tokens", id_, 0, (1 << 63) - 1) for id_ in ids}))


def for_fit(shards: list[Shard], config: AtlasConfig, excluded: tuple[int, ...]) -> list[Shard]:
    """Prepares shards for a fit, which takes frequency from token ids or from `log_frequency`."""
    for purpose, is_wanted in {
        "token effects": config.token_effects,
        "exclusions": excluded,
    }.items():
        if is_wanted and (lacking := _first_without(shards, _IDS)):
            raise ShardError(
                f"{lacking.path} has no token ids, which {purpose} need; see --token-ids"
            )
    by_ids = (
        _first_without(shards, _IDS) is None or _first_without(shards, _LOG_FREQUENCY) is not None
    )
    if config.token_frequency_degree:
        _require_in_all_or_none(shards, _IDS if by_ids else _LOG_FREQUENCY)
        if not shards[0].has(_IDS):
            _require_in_all_or_none(shards, _LOG_FREQUENCY)
        elif by_ids and (both := _first_with(shards, _LOG_FREQUENCY)):
            raise ShardError(
                f"{both.path} has both token ids and log_frequency, and frequency comes from only "
                f"one. To count the ids, pass {role_hint(_LOG_FREQUENCY, IGNORE)}; or else ignore "
                "the ids"
            )
    _require_in_all_or_none(shards, "covariates")
    unused = frozenset({_LOG_FREQUENCY if by_ids else _IDS})
    return [replace(shard, unused=unused, excluded_tokens=excluded) for shard in shards]


def for_cleaning(shards: list[Shard], fitted: Fitted) -> list[Shard]:
    """Prepares shards for `apply`, which marks the rows that the fit would leave out."""
    found = _for_atlas(shards, fitted, set() if fitted.uses_tokens else {_IDS})
    return [_excluding(shard, fitted) if shard.exclude_name else shard for shard in found]


def for_measuring(shards: list[Shard], fitted: Fitted, *, counting: bool) -> list[Shard]:
    """Prepares shards for a score or a report, which leave out the rows that the fit would.

    `counting` keeps the token ids even if the atlas has no use for them, so they can be counted.
    """
    shards = [_excluding(shard, fitted) for shard in shards]
    return _for_atlas(shards, fitted, set() if counting or fitted.uses_tokens else {_IDS})


def _excluding(shard: Shard, fitted: Fitted) -> Shard:
    """The shard with the rows of the atlas's excluded tokens marked in each piece."""
    excluded = fitted.atlas.excluded_tokens
    if excluded and not shard.has(_IDS):
        raise ShardError(
            f"{shard.path} has no token ids, which are needed to leave out the tokens that the "
            "fit left out; see --token-ids"
        )
    return replace(shard, excluded_tokens=excluded)


def _for_atlas(shards: list[Shard], fitted: Fitted, unused: set[str]) -> list[Shard]:
    config, found = fitted.atlas.config, []
    has_frequency = fitted.atlas.frequency_moments is not None
    needs_ids = config.token_effects or len(fitted.atlas.prefix_pairs)
    spare = {_LOG_FREQUENCY: config.token_frequency_degree and not has_frequency}
    for argument, is_spare in (spare | {"covariates": not fitted.uses_covariates}).items():
        if is_spare and (shard := _first_with(shards, argument)):
            warn(f"{shard.path_of(argument)}: {argument} is not used, since the fit had none")
    unused = unused | (set() if fitted.uses_covariates else {"covariates"})
    for shard in shards:
        check_width(shard, fitted.dims, "the atlas")
        by_log_frequency = (
            has_frequency
            and shard.has(_LOG_FREQUENCY)
            and not (shard.has(_IDS) and fitted.has_counts)
        )
        if not shard.has(_IDS) and (needs_ids or (has_frequency and not by_log_frequency)):
            missing = "token ids" if fitted.has_counts else _LOG_FREQUENCY
            remedy = "; see --token-ids" * fitted.has_counts
            raise ShardError(f"{shard.path} has no {missing}, which the atlas needs{remedy}")
        own = frozenset(unused | {_IDS if by_log_frequency else _LOG_FREQUENCY})
        starts_at_zero = shard.starts_at_zero or shard.is_harvested
        found.append(replace(shard, unused=own, starts_at_zero=starts_at_zero))
    return found


def _first_with(shards: list[Shard], argument: str) -> Shard | None:
    return next((shard for shard in shards if shard.has(argument)), None)


def _first_without(shards: list[Shard], argument: str) -> Shard | None:
    return next((shard for shard in shards if not shard.has(argument)), None)


def _require_in_all_or_none(shards: list[Shard], argument: str) -> None:
    having, lacking = _first_with(shards, argument), _first_without(shards, argument)
    if having and lacking:
        name = "token ids" if argument == _IDS else argument
        raise ShardError(f"{lacking.path} has no {name}, but {having.path} has")
