import logging
import os
import signal
import subprocess
import sys

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster

from tests.atlas.corpus import corpus
from tests.shards.files import command, load, refusal, save, save_corpus
from vortex_rs import Atlas, AtlasConfig, shards


@pytest.fixture
def folder(tmp_path):
    x, ids = corpus(46, 256, dtype=np.float32)
    x[:, 0] += 400
    save_corpus(tmp_path / "in", count=23, x=x, token_ids=ids)
    return tmp_path / "in"


def assert_agrees(atlas, written, folder):
    alone = shards.fit(folder, max_norm=3)
    for name in ("rank", "n_rows", "sink_positions"):
        assert getattr(atlas, name) == getattr(alone, name)
    assert atlas.variance_absorbed == pytest.approx(alone.variance_absorbed, abs=1e-8)
    assert len(written) == 23
    for path in written:
        rows = load(folder / os.path.basename(path))
        error = load(folder.parent / "out" / path)["x"] - alone.transform(
            rows["x"], rows["token_ids"]
        )
        assert np.abs(error).max() < 1e-4 * rows["x"][:, 1:].std()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_worker_is_killed_midway_through_each_job(folder):
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
    with cluster, Client(cluster) as client:
        killed = []

        def killing(items, length, label):
            client.wait_for_workers(2)
            victim = (
                min(client.run(os.getpid).values()) if label in ("Fitting", "Cleaning") else None
            )
            for index, item in enumerate(items):
                if index == 2 and victim:
                    os.kill(victim, signal.SIGKILL)
                    killed.append(victim)
                yield item

        where = {"scheduler": cluster.scheduler_address, "progress": killing}
        atlas = shards.fit(folder, max_norm=3, **where)
        written = shards.apply(atlas, folder, folder.parent / "out", **where).written
    assert len(set(killed)) == 2
    assert_agrees(atlas, written, folder)


@pytest.mark.slow
def test_local_workers(folder):
    atlas = folder.parent / "atlas"
    command("fit", folder, "--out", atlas, "--max-norm=3", "--workers=2")
    written = command("apply", atlas, folder, "--out", folder.parent / "out", "--workers=1")[
        "written"
    ]
    assert_agrees(Atlas.load(atlas), written, folder)
    bad = load(folder / "part12.safetensors")
    save(folder / "part12.safetensors", bad | {"x": bad["x"] * np.nan})
    assert "part12.safetensors: x has NaN" in refusal("fit", folder, "--out", atlas, "--workers=2")
    assert "not both" in refusal("fit", folder, "--out", atlas, "--workers=2", "--scheduler=a")


@pytest.mark.slow
def test_the_callers_environment_is_as_it_was(folder, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PYTHONHASHSEED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MKL_NUM_THREADS", "3")
    before, during = dict(os.environ), []

    def watching(items, *_):
        during.append(dict(os.environ))
        return items

    shards.fit(folder / "part9.safetensors", workers=1, progress=watching)
    assert during[0] == dict(os.environ) == before


@pytest.mark.slow
def test_token_effects_holdout_and_score_on_workers(folder):
    options = {"config": AtlasConfig(token_effects="all"), "holdout": 0.2}
    alone, spread = shards.fit(folder, **options), shards.fit(folder, workers=2, **options)
    assert np.array_equal(spread.token_effects, alone.token_effects)
    assert spread.held_out == alone.held_out
    assert shards.score(spread, folder, workers=2) == shards.score(alone, folder)


def stalled_fit(folder, **where):
    """A process that has had its first result from the workers, and goes on when given a line.

    It then logs as Dask does when a send races with a closing connection, which is rare.
    """
    code = """
import logging, signal, vortex_rs.cli as cli
def stalling(items, length, label):
    for index, item in enumerate(items):
        if (index, label) == (1, "Counting tokens"):
            print(flush=True)
            input()
            for name in ("batched", "client", "comm.tcp", "core"):
                logging.getLogger(f"distributed.{name}").error("closed")
        yield item
signal.signal(signal.SIGINT, signal.default_int_handler)
cli._corpus.progress = stalling
cli.main()
"""
    words = ["fit", folder, "--out", folder / "atlas", *(f"--{k}={v}" for k, v in where.items())]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(
        [sys.executable, "-c", code, *words], text=True, start_new_session=True, **pipes
    )
    process.stdout.readline()
    return process


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.slow
def test_ctrl_c_with_workers(folder):
    with stalled_fit(folder, workers=2) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == ("Aborted!", 1)


@pytest.mark.slow
def test_a_scheduler_dies(folder):
    code = """
import distributed
cluster = distributed.LocalCluster(
    n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None,
    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
)
print(cluster.scheduler_address, flush=True)
input()
"""
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as scheduler:
        address = scheduler.stdout.readline().strip()
        with stalled_fit(folder, scheduler=address) as process:
            scheduler.kill()
            scheduler.wait()
            _, errors = process.communicate("\n", timeout=120)
    assert errors == f"Error: the scheduler at {address} was lost\n"
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        line = refusal("fit", folder, "--out", folder / "atlas", "--scheduler", address)
    assert f"no scheduler answers at {address}" in line


@pytest.mark.parametrize("address", ["127.0.0.1", "http://127.0.0.1:1"])
def test_a_scheduler_that_is_no_address(folder, address):
    with pytest.raises(ValueError, match="which is no address"):
        shards.fit(folder, scheduler=address)
