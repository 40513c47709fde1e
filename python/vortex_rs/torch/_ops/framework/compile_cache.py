"""Keeps `torch.compile` from reusing code that it cached for another version of the operators.

torch keys its on-disk caches by a graph, in which an operator is only a name. But the cached code
also fixes the shapes of the operator's results and its backward formula. So a digest of the source
that decides those is added to the key.

`torch.compiler.config.cache_key_tag` could carry the digest, but it belongs to the user, and torch
also looks up a job's profile of dynamic shapes by it before any operator has been traced.
"""

import functools
import hashlib
import sys
from pathlib import Path

from vortex_rs._native import __version__


def add_version_to_key() -> None:
    """Call this whenever an operator is traced, because torch's settings can be per thread."""
    # Inductor is slow to import. If it has not been imported, nothing is about to be cached.
    config = sys.modules.get("torch._inductor.config")
    # This setting maps names to versions, and is part of both AOTAutograd's and Inductor's keys.
    versions = getattr(config, "unsafe_marked_cacheable_functions", None)
    if versions is not None and versions.get("vortex_rs") != (digest := source_digest()):
        config.unsafe_marked_cacheable_functions = versions | {"vortex_rs": digest}  # type: ignore[union-attr]


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
