import sys

import pytest

from vortex_rs._stand_ins import PACKAGES


@pytest.fixture
def undone(monkeypatch):
    """Takes back whatever a plain `install` does in this process."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in PACKAGES]:
        del sys.modules[name]
