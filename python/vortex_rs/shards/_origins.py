"""Reads each shard's provenance, and refuses shards that differ from each other or the atlas."""

import itertools
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from vortex_rs.atlas._distributed import Digest, ModelIdentity, Provenance, public_name
from vortex_rs.shards._errors import ShardError
from vortex_rs.shards._formats.base import CLEANED_BY
from vortex_rs.shards._manifest import is_cleaned
from vortex_rs.shards._shard import Shard

T = TypeVar("T")
# An array that is named after a place in the model, as the column of a SAELens cache is.
_HOOK = re.compile(r"\bhook_|\b(blocks|h)\.\d+|(layers?|hidden_states?)[._/-]?\d+", re.IGNORECASE)
_HARVEST_KEYS = {"weights", "context", "batch_size"}
_REMEDY = "If that is intended, pass --no-check-origin (in Python, check_origin=False)"


def common_provenance(shards: list[Shard], check_origin: bool) -> Provenance:
    """What the shards agree on. With `check_origin`, raises if any two of them disagree."""
    distinct, is_one_model = _distinct(shards), True
    for (a, first), (b, second) in itertools.combinations(distinct, 2):
        if check_origin and a.differs_from(b):
            raise ShardError(
                f"one atlas cannot suit both {a.description} in {first.path} and {b.description} "
                f"in {second.path}{_other_weights(a, b)}. Fit an atlas to each. {_REMEDY}"
            )
        is_one_model &= not a.identity.differs_from(b.identity)
    origins = [origin for origin, _ in distinct]
    models = [origin.identity for origin in origins if is_one_model]
    digests = [model.digest for model in models if model.digest]
    hashes = {key: _agreed(each.get(key) for each in digests) for own in digests for key in own}
    return Provenance(
        model=next((model.name for model in models if model.name), None),
        digest={key: value for key, value in hashes.items() if value} or None,
        layer=_agreed(origin.layer for origin in origins),
        hook=_agreed(origin.hook for origin in origins),
        cleaned=all(origin.cleaned for origin in origins) or None,
    )


def match_origins(fitted: Provenance, shards: list[Shard], check_origin: bool) -> list[Shard]:
    """With `check_origin`, refuses shards whose provenance differs from the atlas's.

    Otherwise such shards are marked as starting at position 0. An atlas refuses sequences whose
    first rows do not look like its attention sink, taking them for slices of longer ones, but the
    first rows of another model or layer have no reason to look like it.
    """
    matched = []
    for shard in shards:
        origin = _provenance_of(shard)
        if (differs := origin.differs_from(fitted)) and check_origin:
            raise ShardError(
                f"the atlas was fitted on {fitted.description}, but {shard.path} has "
                f"{origin.description}{_other_weights(fitted, origin)}. {_REMEDY}"
            )
        matched.append(replace(shard, starts_at_zero=differs))
    return matched


def _provenance_of(shard: Shard) -> Provenance:
    name, text = shard.metadata.get("model"), shard.metadata.get("layer", "")
    layer = int(text) if text.isdecimal() else text or None
    hook = None
    # Only `harvest` is known to name a layer after a module of the transformers model.
    if isinstance(layer, str) and not shard.metadata.keys() >= _HARVEST_KEYS:
        layer, hook = None, layer
    return Provenance(
        model=name and public_name(name),
        digest=_digest(shard.metadata),
        layer=layer,
        hook=shard.key if _HOOK.search(shard.key) else hook,
        cleaned=CLEANED_BY in shard.metadata or is_cleaned(shard.path) or None,
    )


def _digest(metadata: dict[str, str]) -> Digest | None:
    """The hashes in `digest`, and the one in `weights`, for shards that have no `digest`.

    `weights` depends on the harvest's dtype, so it is compared only with one of the same dtype.
    """
    found: Digest = {}
    # Another tool may use the same key for something else.
    with suppress(ValueError, AttributeError):
        hashes = json.loads(metadata.get("digest", "{}")).items()
        found = {key: value for key, value in hashes if isinstance(value, str)}
    if {"weights", "dtype"} <= metadata.keys():
        found[f"harvest-{metadata['dtype']}"] = metadata["weights"]
    return found or None


def _distinct(shards: list[Shard]) -> list[tuple[Provenance, Shard]]:
    """Each distinct provenance, with the first shard that has it."""
    found: dict[str, tuple[Provenance, Shard]] = {}
    for shard in shards:
        origin = _provenance_of(shard)
        found.setdefault(repr(origin), (origin, shard))
    return list(found.values())


def _other_weights(a: Provenance, b: Provenance) -> str:
    """The end of an error's message, if two models differ in their weights but not their names."""
    by_name = ModelIdentity(a.model).differs_from(ModelIdentity(b.model))
    return ", from other weights" * (a.identity.differs_from(b.identity) and not by_name)


def _agreed(values: Iterable[T | None]) -> T | None:
    known = set(values) - {None}
    return known.pop() if len(known) == 1 else None
