"""Writes and reads each format with its own library, and runs the command."""

import json

import numpy as np
import pyarrow
import pyarrow.compute
import safetensors.numpy
import torch
from click.testing import CliRunner

from vortex_rs._core.arrays import BFLOAT16, to_numpy, to_tensor
from vortex_rs.cli import main


def save(path, arrays):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".safetensors":
        safetensors.numpy.save_file(arrays, path, {"note": "kept"})
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.suffix == ".npy":
        np.save(path, arrays["x"])
    elif path.suffix == ".pt":
        torch.save({name: to_tensor(array) for name, array in arrays.items()}, path)
    else:
        table = pyarrow.table({name: _lists(array) for name, array in arrays.items()})
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=3)
    return path


def _lists(array):
    column = pyarrow.array(array.ravel())
    for size in array.shape[:0:-1]:
        column = pyarrow.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return column


def load(path):
    if path.suffix == ".safetensors":
        return safetensors.numpy.load_file(path)
    if path.suffix == ".pt":
        return {name: to_numpy(name, x) for name, x in torch.load(path).items()}
    if path.suffix == ".arrow":
        table, found = pyarrow.ipc.open_stream(path.read_bytes()).read_all(), {}
        for name in table.column_names:
            shape, leaves = np.shape(table[name].to_pylist()), table[name]
            if len(shape) > 1:
                leaves = pyarrow.compute.list_flatten(leaves, recursive=True)
            found[name] = leaves.to_numpy().reshape(shape)
        return found
    found = dict(np.load(path)) if path.suffix == ".npz" else {"x": np.load(path)}
    return {k: x.view(BFLOAT16) if x.dtype == "V2" else x for k, x in found.items()}


def save_corpus(folder, suffix=".safetensors", count=3, **arrays):
    parts = {name: np.array_split(array, count) for name, array in arrays.items()}
    return [
        save(folder / f"part{9 + i}{suffix}", {name: each[i] for name, each in parts.items()})
        for i in range(count)
    ]


def command(*words):
    result = CliRunner().invoke(main, [*map(str, words), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def refusal(*words):
    """The one line of a command that has to fail."""
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (1, "")
    last = result.stderr.splitlines()[-1]
    assert last.startswith("Error: ")
    return last


def skip_plots(monkeypatch):
    """Drawing the plots takes most of a report's time."""
    monkeypatch.setattr("vortex_rs._report.page._section", lambda *_: "")


def contents(folder):
    """Every file's bytes, hidden ones too."""
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def save_dataset(folder, table):
    """As `datasets` leaves one, with a cache beside its data."""
    folder.mkdir(parents=True)
    with pyarrow.ipc.new_stream(folder / "data-0.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    (folder / "cache-0.arrow").write_bytes((folder / "data-0.arrow").read_bytes())
    (folder / "dataset_info.json").write_text("{}")
    (folder / "state.json").write_text('{"_data_files": [{"filename": "data-0.arrow"}]}')


def save_splits(folder, table, names=("train",)):
    for name in names:
        save_dataset(folder / name, table)
    (folder / "dataset_dict.json").write_text(json.dumps({"splits": names}))
