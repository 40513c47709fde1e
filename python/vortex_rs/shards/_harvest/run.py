"""Runs a transformers model over text, and saves one layer's activations as shards."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vortex_rs import _checks
from vortex_rs._extras import needs
from vortex_rs._files import StrPath, replacing
from vortex_rs.shards._formats import FORMATS
from vortex_rs.shards._paths import Paths, as_paths, in_folder
from vortex_rs.shards._runner import Progress, silent

DTYPES = ("float32", "bfloat16", "float16")
_SHARD_BYTES = 1 << 28
# Characters tokenised at a time, rounded up to a whole line.
_BLOCK = 1 << 22


def harvest(
    model: StrPath,
    texts: Paths,
    out: StrPath,
    *,
    layer: int,
    context: int,
    batch_size: int = 8,
    dtype: str = "float32",
    device: str = "cpu",
    progress: Progress | None = None,
) -> list[Path]:
    """Writes safetensors shards with `activations`, (sequences, context, dims), and `token_ids` and
    `attention_mask`, (sequences, context). They record the model's rotary base. Gives their paths.

    Args:
        model: A model's name on the Hugging Face hub, or its folder.
        texts: UTF-8 files, or folders of .txt files. Each is cut into windows, which get the
            tokenizer's special tokens. A file's last window is padded.
        out: A folder with no shards in it.
        layer: The index into the model's `hidden_states`: usually 0 for the embedding output and
            N for the output of block N.
        context: The tokens in a window.
        dtype: That of the model and the shards: "float32", "bfloat16" or "float16".
    """
    layer, context = _checks.integer("layer", layer, 0), _checks.integer("context", context, 1)
    batch_size = _checks.integer("batch_size", batch_size, 1)
    if dtype not in DTYPES:
        raise ValueError(f"dtype is {dtype!r}; expected one of {DTYPES}")
    folder, files = Path(out), _text_files(texts)
    if folder.exists() and (old := in_folder(folder, FORMATS)):
        raise ValueError(
            f"{old[0]} exists, and would be mixed with the new shards; choose another out"
        )
    with needs("hf"):
        import safetensors.torch
        import torch

    tokenizer, network = _load(str(model), context, dtype, device)
    metadata = {"model": str(model), "layer": str(layer), "context": str(context)}
    if (base := _rope_base(network.config.get_text_config(), layer)) is not None:
        metadata["rope_base"] = repr(base)

    windows = (window for file in files for window in _windows(file, tokenizer, context))
    batches = iter(lambda: list(itertools.islice(windows, batch_size)), [])
    shown = (progress or silent)(batches, None, "Running the model")
    results = (_run(network, batch, layer, context, tokenizer.pad_token_id or 0) for batch in shown)
    written: list[Path] = []
    for first in results:
        parts = [first, *itertools.islice(results, _SHARD_BYTES // first["activations"].nbytes)]
        arrays = {name: torch.cat([part[name] for part in parts]) for name in first}
        del parts
        folder.mkdir(parents=True, exist_ok=True)
        written.append(folder / f"shard-{len(written):05}.safetensors")
        with replacing(written[-1]) as file:
            file.write(safetensors.torch.save(arrays, metadata))
    if not written:
        raise ValueError(f"there is no text in {', '.join(map(str, files)) or texts}")
    return written


def _text_files(texts: Paths) -> list[Path]:
    """Reads each through once, so that a bad one is found before the model has run for hours."""
    files = [
        file
        for path in as_paths("texts", texts)
        for file in (in_folder(path, [".txt"]) if path.is_dir() else [path])
    ]
    for file in files:
        if file.is_file() and any("\0" in block for block in _blocks(file)):
            raise ValueError(f"{file} has NUL bytes, so it is not UTF-8 text")
    return files


def _blocks(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while block := file.read(_BLOCK):
                yield block + file.readline(_BLOCK)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason}") from error


def _windows(path: Path, tokenizer: Any, context: int) -> Iterator[list[int]]:
    # Whatever the tokenizer puts around a text goes around each window.
    probe = tokenizer("a", return_special_tokens_mask=True)
    own = [i for i, special in enumerate(probe["special_tokens_mask"]) if not special]
    before, after = probe["input_ids"][: own[0]], probe["input_ids"][own[-1] + 1 :]
    room, ids = context - len(before) - len(after), []
    if room < 1:
        raise ValueError(f"context is {context}, which the tokenizer's special tokens alone fill")
    for block in _blocks(path):
        ids += tokenizer(block, add_special_tokens=False, verbose=False)["input_ids"]
        whole = len(ids) // room * room
        yield from (before + ids[i : i + room] + after for i in range(0, whole, room))
        ids = ids[whole:]
    if ids:
        yield before + ids + after


def _load(name: str, context: int, dtype: str, device: str) -> tuple[Any, Any]:
    with needs("hf"):
        import torch
        import transformers

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device is {device!r}, which torch cannot use: {error}") from error
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and 0 < limit < context:
        raise ValueError(f"context is {context}, but {name} has only {limit} positions")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    network = transformers.AutoModel.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    network = network.get_encoder() if config.is_encoder_decoder else network
    return tokenizer, network.to(device).eval()


def _rope_base(config: Any, layer: int) -> float | None:
    """Some models have one for each type of layer. This takes that of the block before `layer`."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in parameters and (types := getattr(config, "layer_types", None)):
        parameters = parameters.get(types[min(max(layer, 1), len(types)) - 1]) or {}
    base = parameters.get("rope_theta", getattr(config, "rope_theta", None))
    return None if base is None else float(base)


def _run(network: Any, windows: list[list[int]], layer: int, context: int, pad: int) -> Any:
    import torch

    ids = torch.tensor([window + [pad] * (context - len(window)) for window in windows])
    mask = torch.arange(context) < torch.tensor([[len(window)] for window in windows])
    with torch.inference_mode():
        states = network(
            input_ids=ids.to(network.device),
            attention_mask=mask.long().to(network.device),
            output_hidden_states=True,
        ).hidden_states
    if layer >= len(states):
        raise ValueError(
            f"layer is {layer}, but the model has hidden states 0 to {len(states) - 1}"
        )
    x = torch.where(mask[..., None], states[layer].to("cpu", network.dtype), 0)
    if not x.isfinite().all():
        raise ValueError(f"the activations overflow or are NaN in {x.dtype}; try a wider dtype")
    return {"activations": x, "token_ids": ids.int(), "attention_mask": mask}
