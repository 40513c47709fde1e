"""Where shards came from, and warnings when that differs among them or from an atlas's."""

import os
import re
from typing import Any, NamedTuple

from vortex_rs._warn import warn
from vortex_rs.atlas._bulk import Source
from vortex_rs.shards._shard import Shard
from vortex_rs.shards._stamps import is_cleaned

# SAELens names a cache's column after the place in the model.
_HOOK = re.compile(r"\bhook_|^blocks\.\d+\.")


class Origin(NamedTuple):
    """The fields of a `Source` that a shard can have. None is unknown."""

    model: str | None
    layer: int | None
    hook: str | None
    cleaned: bool

    @classmethod
    def of(cls, shard: Shard) -> "Origin":
        layer = shard.metadata.get("layer", "")
        return cls(
            shard.metadata.get("model"),
            int(layer) if layer.isdecimal() else None,
            shard.key if _HOOK.search(shard.key) else None,
            is_cleaned(shard.path),
        )

    def differs_from(self, other: "Origin") -> bool:
        a, b = (o._replace(model=o.model and os.path.normpath(o.model)) for o in (self, other))
        return any(None not in pair and pair[0] != pair[1] for pair in zip(a, b, strict=True))

    def __str__(self) -> str:
        layer = None if self.layer is None else f"layer {self.layer}"
        known = ", ".join(filter(None, (self.model, layer, self.hook)))
        return f"{'cleaned' if self.cleaned else 'raw'} activations" + f" of {known}" * bool(known)


def _distinct(shards: list[Shard]) -> dict[Origin, Shard]:
    found: dict[Origin, Shard] = {}
    for shard in shards:
        found.setdefault(Origin.of(shard), shard)
    return found


def common_origin(shards: list[Shard]) -> dict[str, Any]:
    """The fields on which all shards agree. Warns if any two disagree."""
    found = _distinct(shards)
    if pair := next(((a, b) for a in found for b in found if a.differs_from(b)), None):
        sides = " and ".join(f"{origin} in {found[origin].path}" for origin in pair)
        warn(f"one atlas is being fitted to both {sides}")
    columns = zip(Origin._fields, zip(*found, strict=True), strict=True)
    agreed = {name: values[0] for name, values in columns if len(set(values)) == 1}
    return agreed | {"cleaned": agreed.get("cleaned") or None}


def warn_of_other_origins(source: Source, shards: list[Shard]) -> None:
    own = Origin(source.model, source.layer, source.hook, bool(source.cleaned))
    for origin, shard in _distinct(shards).items():
        if origin.differs_from(own):
            warn(f"the atlas was fitted on {own}, but {shard.path} has {origin}")
