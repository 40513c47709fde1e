"""The table of old pickled names, and the import hook that serves it."""

import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from vortex_rs._migrations.names import MOVED

RELEASED = Path(__file__).parents[1] / "fixtures" / "released"


def unpickled_name(module, name):
    return pickle.loads(f"c{module}\n{name}\n.".encode())


@pytest.mark.slow
@pytest.mark.parametrize("module", MOVED)
def test_every_row_has_a_target(module):
    for name, target in MOVED[module].items():
        home, _, attribute = target.partition(":")
        assert callable(getattr(importlib.import_module(home), attribute))
        assert callable(unpickled_name(module, name))


def test_a_module_that_still_exists_has_its_old_names_and_its_own_source():
    module = importlib.import_module("vortex_rs.atlas._atlas")
    assert "Support" not in vars(module)
    assert unpickled_name(module.__name__, "Support").__module__ == "vortex_rs._migrations.atlas"
    assert "class Atlas(" in module.__loader__.get_source(module.__name__)
    assert "class Atlas(" in inspect.getsource(module)


@pytest.mark.parametrize("module", ["vortex_rs.atlas._atlas", "vortex_rs.atlas._tally"])
def test_other_names_stay_missing(module):
    with pytest.raises(AttributeError, match="Unheard"):
        unpickled_name(module, "Unheard")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("vortex_rs.atlas._unheard")


@pytest.mark.slow
def test_a_fresh_process_needs_no_import_before_it_unpickles():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).finish().n_rows)"
    path = RELEASED / "015629e" / "effects-fitter.pickle"
    found = subprocess.check_output([sys.executable, "-c", code, path], text=True, timeout=200)
    assert int(found) == pickle.loads(path.read_bytes()).finish().n_rows
