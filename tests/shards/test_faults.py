"""A fault stops the run with one line, and nothing is lost."""

import os
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import vortex_rs as vx
from tests.atlas.corpus import TAME, corpus
from tests.shards.files import command, contents, load, refusal, save, save_corpus
from vortex_rs import shards
from vortex_rs.shards import _shard

X, IDS = corpus(dtype=np.float32)
SUFFIXES = [".safetensors", ".npy", ".npz", ".pt", ".arrow"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture(autouse=True)
def _in_a_folder_with_an_atlas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vx.fit_atlas(X).save("atlas")


def both_refuse(tmp_path, *flags):
    before = contents(tmp_path)
    lines = (
        refusal("fit", "in", "--out", "atlas", *flags),
        refusal("apply", "atlas", "in", "--out", "out"),
    )
    assert contents(tmp_path).items() >= before.items()
    assert not (tmp_path / "out" / "part10.safetensors").exists()
    return lines


def in_a_process(prelude, *words):
    code = f"{prelude}\nfrom vortex_rs.cli import main\nmain()"
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)


@pytest.mark.parametrize("keep", [0, 40, -12])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_truncated_shard(tmp_path, suffix, keep):
    path = save_corpus(tmp_path / "in", suffix, x=X)[1]
    path.write_bytes(path.read_bytes()[:keep])
    assert all(f"{path} cannot be read" in line for line in both_refuse(tmp_path))


@pytest.mark.parametrize("flags", [[], ["--max-norm", "5"]])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_is_placed_within_its_file(tmp_path, monkeypatch, value, flags):
    monkeypatch.setattr(_shard, "PIECE_ROWS", 48)
    x = X.copy()
    x[6, 5, 3] = value
    path = save_corpus(tmp_path / "in", x=x)[1]
    for line in both_refuse(tmp_path, *flags):
        assert f"{path}: x has NaN or infinity in row {2 * 48 + 5}" in line


def test_shards_that_do_not_belong_together(tmp_path):
    path = save_corpus(tmp_path / "in", x=X, token_ids=IDS)[1]
    for arrays, cause in [
        ({"x": X[..., :7].copy()}, "has a width of 7"),
        ({"x": X, "token_ids": IDS[:3]}, "token_ids has shape (3, 48)"),
        ({"x": IDS}, "no array of float16"),
        ({"x": X[None]}, "x has shape (1, 12"),
    ]:
        save(path, arrays)
        assert all(str(path) in line and cause in line for line in both_refuse(tmp_path))
    save(path, {"x": X})
    assert f"{path} has no token ids" in refusal("fit", "in", "--out", "atlas")
    save(tmp_path / "ids.npy", {"x": IDS})
    assert "576 token ids, for 960 rows" in refusal("fit", "in", "--out=a", "--token-ids=ids.npy")
    assert "given twice" in refusal("fit", "in", path, "--out", "atlas")
    assert "absent" in refusal("fit", "absent", "--out", "atlas")


def test_code_in_a_file_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"x": torch.ones(2, 3, 4), "trap": Trap()}, "a.pt")
    assert "objects other than tensors" in refusal("fit", "a.pt", "--out", "atlas")
    np.savez("b.npz", x=X, trap=np.array([Trap()]))
    command("apply", "atlas", "b.npz", "--out", "out")
    assert not (tmp_path / "ran").exists()


@posix
def test_inputs_are_never_overwritten(tmp_path):
    path = save_corpus(tmp_path / "in", x=X)[0]
    (tmp_path / "link").symlink_to("in")
    save(tmp_path / "more" / path.name, {"x": X})
    before = contents(tmp_path)
    for words in (
        ["fit", "in", "--out", path],
        ["fit", "in", "--out", "new", "--report", path],
        ["apply", "atlas", "in", "--out", "link"],
    ):
        assert "never overwritten" in refusal(*words)
    assert "one output" in refusal("apply", "atlas", "in", "more", "--out", "out")
    assert contents(tmp_path) == before


@posix
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.slow
def test_a_write_that_fails_keeps_the_earlier_file(tmp_path, suffix):
    save_corpus(tmp_path / "in", suffix, x=X)
    shards.apply(vx.fit_atlas(X, config=TAME), "in", "out")
    before = contents(tmp_path)
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    for words, name in [
        ("apply atlas in --out out", f"out/part9{suffix}"),
        ("fit in --out atlas", "atlas"),
    ]:
        done = in_a_process(no_room, *words.split())
        assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
        assert "File too large" in done.stderr.splitlines()[-1]
        assert name in done.stderr.splitlines()[-1]
    assert contents(tmp_path) == before


@posix
@pytest.mark.parametrize("renames", [2, 3])
@pytest.mark.slow
def test_a_killed_run_is_finished_by_the_same_command(tmp_path, renames):
    """It dies before the second shard's stamp appears, or between that and the shard."""
    save_corpus(tmp_path / "in", x=X)
    shards.apply(vx.fit_atlas(X, config=TAME), "in", "out")
    kill = f"""
import itertools, os, sys
count = itertools.count()
def hook(event, _):
    if event == "os.rename" and next(count) == {renames}:
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
sys.dont_write_bytecode = True
"""
    words = ["apply", "atlas", "in", "--out", "out"]
    assert in_a_process(kill, *words).returncode == -signal.SIGKILL
    assert "out is an unfinished apply" in refusal("fit", "out", "--out=new")
    result = command(*words)
    assert (len(result["skipped"]), len(result["written"])) == (1, 2)
    got = [load(tmp_path / "out" / f"part{i}.safetensors")["x"] for i in (9, 10, 11)]
    np.testing.assert_allclose(np.concatenate(got), vx.Atlas.load("atlas").transform(X), atol=1e-6)
    assert command(*words)["written"] == []
    assert not list(tmp_path.rglob("*.partial"))
    assert shards.fit("out").n_rows == IDS.size


def test_what_changed_is_redone_and_a_strangers_shard_is_refused(tmp_path):
    first, second, _ = save_corpus(tmp_path / "in", x=X)
    shards.apply("atlas", "in", "out")
    save(first, {"x": X})
    (tmp_path / "out" / second.name).write_bytes(b"damaged")
    assert [path.name for path in shards.apply("atlas", "in", "out").written] == [
        first.name,
        second.name,
    ]
    with pytest.raises(ValueError, match="cleaned with another atlas"):
        shards.apply(vx.fit_atlas(X, config=TAME), first, "out")


@pytest.mark.slow
def test_a_second_apply_on_a_folder_in_use(tmp_path):
    save_corpus(tmp_path / "in", x=X)
    others = []

    def interfering(items, *_):
        for item in items:
            others.append(in_a_process("", "apply", "atlas", "in", "--out", "out").stderr)
            yield item

    assert len(shards.apply("atlas", "in", "out", progress=interfering).written) == 3
    assert set(others) == {
        f"Error: {tmp_path / 'out'} is in use by another run, so this apply cannot start\n"
    }
    assert command("apply", "atlas", "in", "--out", "out")["written"] == []


def test_a_header_that_declares_more_than_the_file_has(tmp_path):
    (tmp_path / "in").mkdir()
    header = {"descr": "<f4", "fortran_order": False, "shape": (200_000_000, 1024, 19)}
    with zipfile.ZipFile("in/a.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    for line in both_refuse(tmp_path):
        assert "a.npz cannot be read: x.npy declares 15,564,800,000,000 bytes" in line


@pytest.mark.parametrize("suffix", [".npy", ".safetensors"])
def test_a_shard_that_shrinks_between_pieces(tmp_path, monkeypatch, suffix):
    path, pieces = save(tmp_path / f"a{suffix}", {"x": X}), _shard.Shard.pieces

    def shrinking(shard, *given, **options):
        for piece in pieces(shard, *given, **options):
            yield piece
            os.truncate(path, 4096)

    monkeypatch.setattr(_shard, "PIECE_ROWS", 48)
    monkeypatch.setattr(_shard.Shard, "pieces", shrinking)
    assert f"{path} cannot be read" in refusal("fit", path, "--out", "atlas")


def test_a_shard_that_is_rewritten_in_place_while_it_is_read(tmp_path, monkeypatch):
    path, batch = save(tmp_path / "a.npy", {"x": X}), _shard.Piece.batch

    def rewriting(piece, *given):
        np.lib.format.open_memmap(path)[:] = 1 - X
        os.utime(path, (1, 1))
        return batch(piece, *given)

    monkeypatch.setattr(_shard.Piece, "batch", rewriting)
    assert "rewritten while it was in use" in refusal("fit", path, "--out", "atlas")


@posix
@pytest.mark.parametrize(
    ("suffix", "words"),
    [(".npy", "fit in --out atlas"), (".safetensors", "apply atlas in --out out")],
)
@pytest.mark.slow
def test_a_shard_that_shrinks_within_a_piece(tmp_path, suffix, words):
    path = save(tmp_path / "in" / f"a{suffix}", {"x": np.tile(X, (8, 1, 1))})
    shrink = f"""
import os
from vortex_rs.shards._shard import Shard
def pieces(*given, read=Shard.pieces, **options):
    for piece in read(*given, **options):
        os.truncate({str(path)!r}, 4096)
        yield piece
Shard.pieces = pieces
"""
    before = (tmp_path / "atlas").read_bytes()
    done = in_a_process(shrink, *words.split())
    [line] = [line for line in done.stderr.splitlines() if "Error" in line]
    assert done.returncode == 1
    assert f"{path} cannot be read: most likely another program cut it short" in line
    assert (tmp_path / "atlas").read_bytes() == before
    assert not (tmp_path / "out" / path.name).exists()


@posix
@pytest.mark.slow
def test_a_bus_error_after_a_command_is_not_blamed_on_a_shard(tmp_path):
    save(tmp_path / "a.npy", {"x": X})
    later = """
import signal
from vortex_rs import shards
signal.signal(signal.SIGBUS, lambda *_: print("the caller's handler"))
shards.fit("a.npy")
signal.raise_signal(signal.SIGBUS)
"""
    assert in_a_process(later, "--version").stdout.startswith("the caller's handler")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize(
    "words",
    [
        "fit wide.npz --out new --positional-harmonics 64",
        "fit wide.npz --out new --token-effects all",
        "score wide wide.npz",
    ],
)
@pytest.mark.slow
def test_memory_runs_out_at_any_point(rng, words):
    x, ids = rng.standard_normal((2, 256, 8192), np.float32), np.arange(512).reshape(2, 256)
    np.savez("wide.npz", x=x, token_ids=ids)
    vx.fit_atlas(x, ids, config=vx.AtlasConfig(token_effects="all")).save("wide")
    with_ever_more_memory = """
import itertools, os, pathlib, resource, signal, sys, vortex_rs.cli
# With no room at all, Python could not even import a module.
for room in itertools.count(4 << 20, 13 << 20):
    if not os.fork():
        signal.alarm(60)
        used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + room, used + room))
        break
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != 1 or room > 1 << 31:
        sys.exit(status)
"""
    done = in_a_process(with_ever_more_memory, *words.split())
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    errors = [line for line in done.stderr.splitlines() if line.startswith("Error")]
    assert sum("out of memory" in line for line in errors) > 3


@pytest.mark.slow
def test_commands_import_what_they_need_before_they_take_memory():
    """If memory runs out while Python compiles a module, it may not raise a MemoryError."""
    np.savez("a.npz", x=X, token_ids=IDS)
    code = """
import encodings.cp437, sys  # zipfile would ask for this one, which is only a table
from vortex_rs.cli import main
before = set(sys.modules)
for words in ["fit a.npz --out new", "score new a.npz", "apply new a.npz --out out"]:
    main(words.split(), standalone_mode=False)
# Older releases of tqdm ask for termios late. It is written in C, so nothing is compiled.
sys.exit(" ".join(set(sys.modules) - before - {"termios"}) or 0)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
