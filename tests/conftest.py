import math
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from vortex_rs import _native
from vortex_rs._core import threads
from vortex_rs.torch import _linear

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

pytest_plugins = ["tests.backends"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Inductor's cache is not keyed by the processor, so one from an earlier run on another machine
    # can give wrong numbers. xdist's workers inherit this run's cache.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="inductor-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=_native.available_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("VORTEX_RS_ISA", request.param)
    assert _native.isa() == request.param
    return request.param


@pytest.fixture(autouse=True)
def _thread_count_is_restored(monkeypatch):
    monkeypatch.setattr(threads, "_chosen", None)


@pytest.fixture(autouse=True)
def _own_products(monkeypatch):
    """On every processor, and in the tests' small layers too."""
    dtypes = torch.float32, torch.bfloat16, torch.float16
    monkeypatch.setattr(_linear, "DTYPES", dict.fromkeys(_native.available_isas(), dtypes))
    monkeypatch.setattr(_linear, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(_linear, "MOST_ROWS", math.inf)


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside test data is absent")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny_model import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))
