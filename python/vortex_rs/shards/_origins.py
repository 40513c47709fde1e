"""Where shards came from, and refusals when that differs among them or from an atlas's."""

import itertools
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from vortex_rs.atlas._distributed import Digest, ModelIdentity, Provenance, public_name
from vortex_rs.shards._errors import ShardError
from vortex_rs.shards._formats.base import CLEANED_BY
from vortex_rs.shards._manifest import is_cleaned
from vortex_rs.shards._shard import Shard

T = TypeVar("T")
# An array that is named after a place in the model, as the column of a SAELens cache is.
_HOOK = re.compile(r"\bhook_|\b(blocks|h)\.\d+|(layers?|hidden_states?)[._/-]?\d+", re.IGNORECASE)
_REMEDY = "If that is intended, pass --no-check-origin (in Python, check_origin=False)"


class Origin(NamedTuple):
    """The fields of a `Provenance` that a shard can have. None is unknown."""

    model: ModelIdentity
    layer: int | None
    hook: str | None
    cleaned: bool

    @classmethod
    def of(cls, shard: Shard) -> "Origin":
        name, layer = shard.metadata.get("model"), shard.metadata.get("layer", "")
        # Another tool may record a layer by its name.
        named_layer = None if layer.isdecimal() else layer or None
        return cls(
            ModelIdentity(name and public_name(name), _digest(shard.metadata)),
            int(layer) if layer.isdecimal() else None,
            shard.key if _HOOK.search(shard.key) else named_layer,
            CLEANED_BY in shard.metadata or is_cleaned(shard.path),
        )

    def differs_from(self, other: "Origin") -> bool:
        pairs = zip(self[1:], other[1:], strict=True)
        return self.model.differs_from(other.model) or any(
            None not in pair and pair[0] != pair[1] for pair in pairs
        )

    def __str__(self) -> str:
        layer = None if self.layer is None else f"layer {self.layer}"
        known = ", ".join(filter(None, (self.model.name, layer, self.hook)))
        return f"{'cleaned' if self.cleaned else 'raw'} activations" + f" of {known}" * bool(known)


def _digest(metadata: dict[str, str]) -> Digest | None:
    """`weights` depends on the harvest's dtype, and is the only hash that older shards have."""
    found: Digest = {}
    # Another tool may use the same key for something else.
    with suppress(ValueError, AttributeError):
        hashes = json.loads(metadata.get("digest", "{}")).items()
        found = {key: value for key, value in hashes if isinstance(value, str)}
    if {"weights", "dtype"} <= metadata.keys():
        found[f"harvest-{metadata['dtype']}"] = metadata["weights"]
    return found or None


def _distinct(shards: list[Shard]) -> list[tuple[Origin, Shard]]:
    """Each origin, and the first shard that has it."""
    found: dict[str, tuple[Origin, Shard]] = {}
    for shard in shards:
        origin = Origin.of(shard)
        found.setdefault(repr(origin), (origin, shard))
    return list(found.values())


def _other_weights(a: Origin, b: Origin) -> str:
    """Two models of one name need a word on what differs."""
    by_name = ModelIdentity(a.model.name).differs_from(ModelIdentity(b.model.name))
    return ", from other weights" * (a.model.differs_from(b.model) and not by_name)


def _agreed(values: Iterable[T | None]) -> T | None:
    known = set(values) - {None}
    return known.pop() if len(known) == 1 else None


def common_origin(shards: list[Shard], check_origin: bool) -> dict[str, Any]:
    """The fields of `Provenance` on which no shards disagree. Raises if any do, when checking."""
    found, is_one_model = _distinct(shards), True
    for (a, first), (b, second) in itertools.combinations(found, 2):
        if check_origin and a.differs_from(b):
            raise ShardError(
                f"one atlas cannot suit both {a} in {first.path} and {b} in {second.path}"
                f"{_other_weights(a, b)}. Fit an atlas to each. {_REMEDY}"
            )
        is_one_model &= not a.model.differs_from(b.model)
    origins = [origin for origin, _ in found]
    models = [origin.model for origin in origins if is_one_model]
    digests = [model.digest for model in models if model.digest]
    hashes = {key: _agreed(each.get(key) for each in digests) for own in digests for key in own}
    return {
        "model": next((model.name for model in models if model.name), None),
        "digest": {key: value for key, value in hashes.items() if value} or None,
        "layer": _agreed(origin.layer for origin in origins),
        "hook": _agreed(origin.hook for origin in origins),
        "cleaned": all(origin.cleaned for origin in origins) or None,
    }


def match_origins(source: Provenance, shards: list[Shard], check_origin: bool) -> list[Shard]:
    """Refuses shards of another origin than the atlas's, or else lets them through.

    An atlas suspects a slice when first rows do not look like its sink, but those of another origin
    have no reason to.
    """
    own, found = Origin(source.identity, source.layer, source.hook, bool(source.cleaned)), []
    for shard in shards:
        origin = Origin.of(shard)
        if (differs := origin.differs_from(own)) and check_origin:
            raise ShardError(
                f"the atlas was fitted on {own}, but {shard.path} has {origin}"
                f"{_other_weights(own, origin)}. {_REMEDY}"
            )
        found.append(replace(shard, starts_at_zero=differs))
    return found
