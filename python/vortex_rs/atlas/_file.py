"""The saved atlas. `docs/atlas-file.md` defines the format."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from vortex_rs._arrays import Array
from vortex_rs._files import StrPath, replacing
from vortex_rs.atlas._atlas import BLOCKS, Atlas, Support
from vortex_rs.atlas._config import AtlasConfig
from vortex_rs.atlas._design import Spread
from vortex_rs.atlas._tokens import Vocabulary

FORMAT, VERSION = "vortex-rs atlas", 1
_FIGURES = ("variance_absorbed", "rank", "factorization", "n_rows", "sink_positions", "sink_share")


def save(atlas: Atlas, path: StrPath) -> None:
    text, arrays = _contents(atlas)
    metadata = {"format": FORMAT, "format_version": str(VERSION), "atlas": text}
    with replacing(path) as file:
        file.write(safetensors.numpy.save(arrays, metadata | {"sha256": _checksum(text, arrays)}))


def fingerprint(atlas: Atlas) -> str:
    """The same for an atlas and its saved copies, and for no other."""
    return _checksum(*_contents(atlas))


def load(path: StrPath) -> Atlas:
    # The library's own errors for a missing file or a folder do not all name it.
    Path(path).open("rb").close()
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            _check_version(metadata)
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        if _checksum(metadata["atlas"], arrays) != metadata["sha256"]:
            raise ValueError("it is damaged: its checksum does not match")
        return _atlas(json.loads(metadata["atlas"]), arrays)
    except ValueError as error:
        raise ValueError(f"{path} cannot be loaded as an atlas: {error}") from error
    except (safetensors.SafetensorError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not an atlas: {error!r}") from error


def _check_version(metadata: dict[str, str]) -> None:
    version = metadata.get("format_version")
    if version is None or metadata.get("format") != FORMAT:
        raise ValueError("its metadata lacks an atlas's format and format_version")
    if version != str(VERSION):
        raise ValueError(
            f"it has format_version {version}, and this release reads only version {VERSION}. "
            "Upgrade vortex-rs to read newer ones"
        )


def _contents(atlas: Atlas) -> tuple[str, dict[str, Array]]:
    support = atlas._support
    fields = {name: getattr(atlas, name) for name in (*_FIGURES, "absorbed_by_block")} | {
        "config": dataclasses.asdict(atlas.config),
        "seen_positions": support.seen_positions,
        "fitted_positions": support.fitted_positions,
        "log_frequency": support.frequency and dataclasses.asdict(support.frequency),
        "n_covariates": support.n_covariates,
    }
    arrays = {
        "coefficients": atlas.coefficients,
        "per_dim_absorbed": atlas.per_dim_absorbed,
        "sink_means": support.sink_means,
        "sink_counts": support.sink_counts,
    }
    if support.vocabulary is not None:
        arrays["token_log_frequency"] = support.vocabulary.log_frequency
    return json.dumps(fields), {name: np.ascontiguousarray(each) for name, each in arrays.items()}


def _checksum(text: str, arrays: dict[str, Array]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _atlas(fields: dict[str, Any], arrays: dict[str, Array]) -> Atlas:
    spread, table = fields["log_frequency"], arrays.get("token_log_frequency")
    return Atlas(
        coefficients=arrays["coefficients"],
        per_dim_absorbed=arrays["per_dim_absorbed"],
        config=AtlasConfig(**fields["config"]),
        **{name: fields[name] for name in _FIGURES},
        _block_shares=tuple(fields["absorbed_by_block"][block] for block in BLOCKS),
        _support=Support(
            seen_positions=tuple(fields["seen_positions"]),
            fitted_positions=tuple(fields["fitted_positions"]),
            frequency=None if spread is None else Spread(**spread),
            vocabulary=None if table is None else Vocabulary(table),
            n_covariates=fields["n_covariates"],
            sink_means=arrays["sink_means"],
            sink_counts=arrays["sink_counts"],
        ),
    )
