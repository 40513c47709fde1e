"""The file formats, by suffix."""

from pathlib import Path

from vortex_rs.shards._formats.arrow import ArrowFile
from vortex_rs.shards._formats.base import ArrayFile
from vortex_rs.shards._formats.numpy import NpyFile, NpzFile
from vortex_rs.shards._formats.safetensors import SafetensorsFile
from vortex_rs.shards._formats.torch import TorchFile

FORMATS: dict[str, type[ArrayFile]] = {
    ".safetensors": SafetensorsFile,
    ".npy": NpyFile,
    ".npz": NpzFile,
    ".pt": TorchFile,
    ".pth": TorchFile,
    ".arrow": ArrowFile,
    ".feather": ArrowFile,
}
SUFFIXES = ", ".join(FORMATS)


def open_file(path: Path) -> ArrayFile:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"its format is unknown; expected one of {SUFFIXES}")
    return FORMATS[path.suffix.lower()](path)
