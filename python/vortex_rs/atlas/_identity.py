"""Decides whether two records name the same model."""

from pathlib import PureWindowsPath
from typing import NamedTuple

# Hashes of one sample of a model's weights, keyed by the precision that the sample was rounded to.
# A model in half precision cannot give every hash, but it can give "signs", since rounding never
# changes a sign.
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
    """A model's name and the digest of its weights. Either is None if it is unknown."""

    name: str | None = None
    digest: Digest | None = None

    def differs_from(self, other: "ModelIdentity") -> bool:
        """Whether the two are known to be different models.

        Equal hashes of an unmerged adapter mean the same model. Otherwise the most precise hash
        that both have decides, where keys other than `PRECISIONS` rank last. If they share no hash,
        the last components of their names decide.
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
