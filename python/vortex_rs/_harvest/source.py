"""Gets the model from a name or from the caller, and says what the shards record of it."""

import json
import os
from pathlib import Path
from typing import Any

from vortex_rs._core.extras import needs
from vortex_rs.atlas._distributed import public_name

with needs("hf"):
    from vortex_rs._harvest import checkpoint, loaded, weights
    from vortex_rs._harvest.checkpoint import Checkpoint
    from vortex_rs.atlas.torch.interface import digest

# Follows the name of a loaded model whose weights are not known to be its checkpoint's. Where one
# side has no digest, names decide whether two models are the same, so the name must differ.
_IN_MEMORY = " (in memory)"


def open_model(
    model: Any, tokenizer: Any, context: int, dtype: str | None, device: str | None
) -> tuple[Checkpoint, dict[str, str]]:
    """Gives the model, ready to run, and the shards' metadata about it."""
    checkpoint.check_tokenizer(tokenizer)
    if isinstance(model, str | os.PathLike):
        target = checkpoint.usable_device(device or "cpu")
        found = checkpoint.load(os.fspath(model), tokenizer, context, dtype or "float32")
        metadata = _origin(found, is_checkpoint=True)
        found.used.to(target)
    else:
        found = loaded.adopt(model, tokenizer, context, dtype, device)
        metadata = _origin(found, is_checkpoint=weights.equals_checkpoint(found.root, found.used))
    own_dtype = str(found.used.dtype).removeprefix("torch.")
    device_type = checkpoint.input_device(found.used).type
    return found, {"dtype": dtype or own_dtype, "device": device_type} | metadata


def _origin(found: Checkpoint, *, is_checkpoint: bool) -> dict[str, str]:
    metadata = {
        "model": _public(found.name) + ("" if is_checkpoint else _IN_MEMORY),
        "weights": (weights.sample_hash if is_checkpoint else weights.whole_hash)(found.used),
    }
    hashes = digest(found.whole)
    return metadata | ({"digest": json.dumps(hashes)} if hashes else {})


def _public(model: str) -> str:
    """A path may hold its user's name, so a folder is recorded by its last component alone."""
    return Path(os.path.abspath(model)).name if os.path.exists(model) else public_name(model)
