"""A saved language model: a config and weights, in a local folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from vortex_rs._core.extras import needs
from vortex_rs._core.files import StrPath, atomic_write

_CONFIG, _PICKLED, _SAFETENSORS = "config.json", "pytorch_model.bin", "model.safetensors"


def load_config_hf(model_name: StrPath) -> dict[str, Any]:
    """The contents of a model's `config.json`."""
    path = _find(model_name, _CONFIG)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}; expected a JSON object")
    return config


def load_state_dict_hf(
    model_name: StrPath, device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """A model's weights, by default on the CPU. No code in the file is run.

    Args:
        dtype: Converts every float tensor but `A_log` and `D`, which layers may keep in float32.
    """
    path = _find(model_name, _PICKLED, _SAFETENSORS)
    try:
        if path.name == _SAFETENSORS:
            weights = load_file(path)
        else:
            weights = torch.load(path, map_location="cpu", weights_only=True)
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # A damaged file fails in many ways.
        raise ValueError(
            f"{path} is damaged, or holds more than weights, which is not safe to load"
        ) from error
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise ValueError(f"{path} is not a state dict, which maps names to tensors")
    for name, tensor in weights.items():
        is_kept = not tensor.is_floating_point() or name.rpartition(".")[2] in ("A_log", "D")
        weights[name] = tensor.to(device=device, dtype=None if is_kept else dtype)
    return weights


def save(folder: StrPath, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
    """Writes the config and the weights. Neither file is replaced until both are written."""
    text, folder = json.dumps(config, indent=4), Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / _CONFIG) as config_file:
        config_file.write(text.encode())
        config_file.flush()
        with atomic_write(folder / _PICKLED) as file:
            torch.save(weights, file)


def _find(model_name: StrPath, *files: str) -> Path:
    """The first of these files that the model has."""
    folder = Path(model_name).expanduser()
    if not folder.is_dir():
        return _download(os.fspath(model_name), files)
    for file in files:
        if (folder / file).is_file():
            return folder / file
    raise FileNotFoundError(f"{model_name} has no {' or '.join(files)}")


def _download(name: str, files: tuple[str, ...]) -> Path:
    with needs("hf"):
        from huggingface_hub import errors, hf_hub_download

    failures: list[Exception] = []
    for file in files:
        try:
            return Path(hf_hub_download(name, file))
        except (
            errors.HFValidationError,
            errors.HfHubHTTPError,
            errors.EntryNotFoundError,
        ) as error:
            failures.append(error)
    raise FileNotFoundError(
        f"{name} is not a folder, and the Hugging Face Hub did not give its "
        f"{' or '.join(files)}: {failures[0]}"
    ) from failures[0]
