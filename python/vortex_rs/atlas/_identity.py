"""Decides whether two records name the same model."""

from pathlib import PureWindowsPath
from typing import NamedTuple

# Hashes of one sample of a model's weights, by the precision at which the sample was read. A model
# in half precision cannot give them all, but rounding never changes a sign.
Digest = dict[str, str]
PRECISIONS = ("float32", "bfloat16", "float16", "signs")
# The key of a hash of the signs with an adapter left unmerged. A rounded weight plus an adapter's
# update can have another sign than the exact sum, so only this hash is the same in every dtype.
ADAPTER = "adapter"


def public_name(model: str) -> str:
    """A model's name as a file may hold it: an absolute path is cut to its last component."""
    # This class takes both kinds of separator, on any system.
    path = PureWindowsPath(model)
    return path.name if path.anchor else model


class ModelIdentity(NamedTuple):
    """What is known of a model. None is unknown."""

    name: str | None = None
    digest: Digest | None = None

    def differs_from(self, other: "ModelIdentity") -> bool:
        """The most exact hash that both have decides. Without one, the names' last components do.

        Hashes under keys other than `PRECISIONS` rank after those, except that equal hashes of an
        unmerged adapter settle it.
        """
        own, theirs = self.digest or {}, other.digest or {}
        if ADAPTER in own and own[ADAPTER] == theirs.get(ADAPTER):
            return False
        for key in (*PRECISIONS, *own):
            if key in own and key in theirs:
                return own[key] != theirs[key]
        if not self.name or not other.name:
            return False
        return PureWindowsPath(self.name).name != PureWindowsPath(other.name).name
