"""`harvest`: checks the arguments, then runs the model batch by batch and writes the shards."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vortex_rs._core import checks
from vortex_rs._core.arrays import Array, Entry
from vortex_rs._core.files import StrPath
from vortex_rs._core.warn import warn
from vortex_rs._harvest.corpus import open_corpus
from vortex_rs._harvest.files import FORMATS
from vortex_rs._harvest.layers import Layer, checked_layers
from vortex_rs._harvest.output import Output, other_model
from vortex_rs._harvest.texts import FileTexts, Texts
from vortex_rs._harvest.windows import Chunker
from vortex_rs.shards._interface import Progress, no_progress

if TYPE_CHECKING:
    from torch import nn

    from vortex_rs._harvest.network import Network

DTYPES = ("float32", "bfloat16", "float16")
# A shard ends with the batch that takes it past either limit.
_SHARD_BYTES, _SHARD_TOKENS = 1 << 28, 1 << 20


class _Shard(NamedTuple):
    number: int
    ids: Array
    mask: Array
    # The layers whose folders do not have this shard yet.
    layers: list[Layer]


class Step(NamedTuple):
    """One batch that the model is about to run."""

    shard: _Shard
    windows: slice
    # Counts of real tokens: in this batch, before it, and (an estimate) in the whole harvest.
    tokens: int
    tokens_before: int
    expected: int | None


def harvest(
    model: "StrPath | nn.Module",
    texts: StrPath | Iterable[Any],
    out: StrPath,
    *,
    layer: int | str | Iterable[int | str],
    context: int,
    tokenizer: Any = None,
    batch_size: int = 8,
    dtype: str | None = None,
    device: str | None = None,
    progress: Progress | None = None,
    column: str | None = None,
    format: str | None = None,
    pack: bool = False,
    max_tokens: int | None = None,
) -> list[Path]:
    """Runs a model over texts, and saves its activations as safetensors shards.

    A shard holds `activations`, (sequences, context, dims), and `token_ids` and `attention_mask`,
    (sequences, context). Returns the shards' paths, layer after layer: indices in order, and then
    names in alphabetical order. The same call finishes an interrupted run. A call with other
    arguments on the same folder is refused.

    Args:
        model: A model's name on the Hugging Face hub, or its folder. An adapter in it is applied.
            Or a loaded transformers model, which is run without dropout, and left as it was.
        texts: Paths of UTF-8 text, JSON Lines, CSV, Parquet, Arrow, datasets saved to disk, or
            folders of such files. Or any iterable of records, which is read lazily: texts, chats,
            token ids, or dicts that are like the rows of a file. Each record (a text file, a line,
            a row or an item) is cut into windows, which get the tokenizer's special tokens. A
            record's last window is padded.
        out: The folder for the shards. Several layers each get a folder in it, such as `layer-3`.
        layer: One or more places in the model. Each is an index into `hidden_states`, a module's
            name for its output, such as "gpt_neox.layers.2.mlp", or that name and ":input". In most
            models, index 0 is the embedding's output and N is block N's. In Mamba models, 0 is the
            first block's output.
        context: The number of tokens in a window, which is what the model sees at once.
        tokenizer: A transformers tokenizer. A loaded model needs one. For a name or a folder, it
            is by default the one that is saved with the model.
        batch_size: The number of windows in each forward pass.
        dtype: The dtype of the model and the shards: "float32", "bfloat16" or "float16". The
            default is "float32". A loaded model keeps its own, and any other is refused.
        device: Where the model runs, such as "cuda". The default is "cpu". A loaded model stays
            where it is, and any other device is refused.
        progress: As in `fit`. Its items are the batches.
        column: The column that has the text, chat or token ids. By default, a row gives the first
            of `text`, `messages` and `input_ids` that is not empty.
        format: The format of all the files, whatever their names: "text", "jsonl", "csv", "tsv",
            "parquet" or "arrow".
        pack: Joins all records with the tokenizer's end token, and cuts that into windows.
        max_tokens: Stops at this many real tokens, special ones included.
    """
    layers, context = checked_layers(layer), checks.integer("context", context, 1)
    batch_size = checks.integer("batch_size", batch_size, 1)
    if max_tokens is not None:
        max_tokens = checks.integer("max_tokens", max_tokens, 1)
    if dtype not in (None, *DTYPES):
        raise ValueError(f"dtype is {dtype!r}; expected one of {DTYPES}")
    if not isinstance(column, str | None):
        raise TypeError(f"column is {column!r}; expected a string")
    if format not in (None, *FORMATS):
        raise ValueError(f"format is {format!r}; expected one of {FORMATS}")
    # An iterator cannot give an item twice, so nothing is taken from it until all else is checked.
    records = None if isinstance(texts, Iterator) else _opened(texts, column, format, max_tokens)
    settings = _as_text(
        context=context, batch_size=batch_size, pack=bool(pack), max_tokens=max_tokens
    )
    output = Output(Path(out), layers, settings, _as_text(layers=layers, column=column or "text"))
    output.check()

    from vortex_rs._harvest.network import Network
    from vortex_rs._harvest.source import open_model

    source, origin = open_model(model, tokenizer, context, dtype, device)
    network = Network(source, layers, context)
    for n, own in output.settings.items():
        own.update(origin)
        if (base := network.rope_base(n)) is not None:
            own["rope_base"] = repr(base)
    chunker = Chunker(network.tokenizer, context, pack, max_tokens, network.n_tokens)
    job = _Job(network, output, context, batch_size, np.dtype(origin["dtype"]))
    output.check()
    records = records or _opened(texts, column, format, max_tokens)
    output.marker_settings["texts"] = records.name
    with output.claimed():
        with closing(job.steps(records, chunker, max_tokens)) as steps:
            job.run((progress or no_progress)(steps, None, "Running the model"))
        if not job.n_shards:
            raise ValueError(f"there is no text in {records.description}")
        output.check_end(job.n_shards)
    if records.warning:
        warn(records.warning)
    return [output.paths(index)[n] for n in layers for index in range(job.n_shards)]


def _opened(texts: Any, column: str | None, format: str | None, max_tokens: int | None) -> Texts:
    records = open_corpus(texts, column, format)
    if isinstance(records, FileTexts):
        records.check_starts(1 if max_tokens else None)
    return records


def _as_text(**settings: object) -> dict[str, str]:
    return {name: str(value) for name, value in settings.items()}


class _Job:
    def __init__(
        self, network: "Network", output: Output, context: int, size: int, dtype: np.dtype[Any]
    ) -> None:
        self._network, self._output, self._dtype = network, output, dtype
        self._context, self._batch_size = context, size
        row_bytes = max(network.widths.values()) * dtype.itemsize
        tokens = min(_SHARD_BYTES // row_bytes, _SHARD_TOKENS)
        self._shard_size = size * (1 + tokens // (size * context))
        self.n_shards = 0
        self._unchecked = set(network.widths)

    def steps(self, texts: Texts, chunker: Chunker, budget: int | None) -> Generator[Step]:
        """Yields the batches of the shards that are still missing.

        A whole shard is tokenised before its first batch runs, since the file's header needs its
        size.
        """
        windows, done, size = chunker.windows(texts), 0, self._batch_size
        while shard := self._next_shard(windows):
            self.n_shards += 1
            counts = shard.mask.sum(1)
            expected, total = budget, done + int(counts.sum())
            if len(counts) < self._shard_size:
                expected = total
            elif share := texts.share_read:
                guess = max(total, round(chunker.n_tokenised / share))
                expected = min(guess, budget or guess)
            for start in range(0, len(counts) if shard.layers else 0, size):
                tokens = int(counts[start : start + size].sum())
                yield Step(shard, slice(start, start + size), tokens, done, expected)
                done += tokens
            done = total

    def _next_shard(self, windows: Iterator[list[int]]) -> _Shard | None:
        found = [np.array(each, np.int32) for each in itertools.islice(windows, self._shard_size)]
        if not found:
            return None
        mask = np.arange(self._context) < np.array([[len(each)] for each in found])
        ids = np.full(mask.shape, self._network.pad, np.int32)
        ids[mask] = np.concatenate(found)
        layers = self._output.missing(self.n_shards, _row_arrays(ids, mask))
        if saved := self._unchecked - set(layers):
            self._check_saved(saved, ids[: self._batch_size], mask[: self._batch_size])
        return _Shard(self.n_shards, ids, mask, layers)

    def _check_saved(self, layers: set[Layer], ids: Array, mask: Array) -> None:
        """Runs a saved batch again, since a hook can change activations with no trace in a hash."""
        found = self._network.run(ids, mask)
        for layer in layers:
            saved = self._output.activations(self.n_shards, layer, len(ids))
            if not self._network.matches(found[layer], saved, mask):
                raise other_model(self._output.paths(self.n_shards)[layer])
        self._unchecked -= layers

    def run(self, shown: Iterable[Step]) -> None:
        steps, widths = iter(shown), self._network.widths
        try:
            for first in steps:
                number, ids, mask, layers = first.shard
                entries = {n: Entry((*ids.shape, widths[n]), self._dtype) for n in layers}
                others = itertools.islice(steps, (len(ids) - 1) // self._batch_size)
                with self._output.writing(number, _row_arrays(ids, mask), entries) as writers:
                    for step in itertools.chain([first], others):
                        found = self._network.run(ids[step.windows], mask[step.windows])
                        for layer, writer in writers.items():
                            writer.append("activations", found[layer])
                    self._network.check_unchanged()
        finally:
            # So that a progress bar ends its line before an error is printed.
            if isinstance(steps, Generator):
                steps.close()


def _row_arrays(ids: Array, mask: Array) -> dict[str, Array]:
    return {"token_ids": ids, "attention_mask": mask}
