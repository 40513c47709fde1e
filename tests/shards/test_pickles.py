"""New pickles name only public classes and functions."""

import pickle
import pickletools
from pathlib import Path

import pytest

from vortex_rs import shards


def own_names_in(value):
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    return {arg for op, arg, _ in operations if op.name == "GLOBAL" and "vortex_rs" in arg}


def test_the_result_of_apply():
    result = shards.Applied([Path("a.npy")], [Path("b.npy")])
    assert own_names_in(result) == {"vortex_rs.shards Applied"}
    assert pickle.loads(pickle.dumps(result)) == result


@pytest.mark.parametrize("name", shards.__all__)
def test_each_public_name(name):
    assert own_names_in(getattr(shards, name)) == {f"vortex_rs.shards {name}"}


def test_an_error(tmp_path):
    with pytest.raises(ValueError, match="has no activation files") as caught:
        shards.fit(tmp_path)
    assert own_names_in(caught.value) == set()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, ValueError) and str(copy) == str(caught.value)
