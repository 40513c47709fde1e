"""A fit of files leaves out the outliers that a fit of one array does."""

import numpy as np
import pytest

import vortex_rs as vx
from tests.atlas.corpus import assert_same_atlas
from tests.atlas.test_outliers import CONFIG, spiked
from tests.shards.marks import slow
from vortex_rs import shards


@pytest.fixture
def corpus(tmp_path):
    """The first shard is one sequence, and the second has no outliers."""
    x, ids, outliers = spiked()
    x[1:20][outliers[1:20]] /= 30
    for index, part in enumerate((slice(0, 1), slice(1, 20), slice(20, 60))):
        np.savez(tmp_path / f"{index}.npz", x=x[part], token_ids=ids[part])
    return x, ids


@pytest.mark.parametrize("workers", [None, slow(1)])
def test_files_give_the_atlas_of_one_array(tmp_path, corpus, workers):
    atlas = shards.fit(tmp_path, config=CONFIG, workers=workers)
    whole = vx.fit_atlas(*corpus, config=CONFIG)
    assert_same_atlas(atlas, whole)
    assert atlas.outlier_threshold == whole.outlier_threshold
    assert shards.score(atlas, tmp_path).n_rows == atlas.n_rows < corpus[1].size


@pytest.mark.parametrize(("names", "passes"), [(["1.npz"], 1), (["1.npz", "2.npz"], 2)])
def test_only_files_with_outliers_are_read_twice(tmp_path, corpus, names, passes):
    labels = []

    def progress(items, length, label):
        labels.append(label)
        return items

    shards.fit([tmp_path / name for name in names], progress=progress)
    assert sum(label.startswith("Fitting") for label in labels) == passes


def test_methods_leave_out_the_tokens_that_the_fit_excluded(tmp_path, corpus):
    (x, ids), atlas = corpus, shards.fit(tmp_path, config=CONFIG, exclude_tokens=[1, 2])
    assert atlas.excluded_tokens == (1, 2)
    assert atlas.evaluate(x, ids).n_rows == atlas.n_rows
    assert atlas.score(x, ids) == pytest.approx(atlas.variance_absorbed)
    with pytest.raises(ValueError, match="token_ids is missing"):
        atlas.score(x, log_frequency=np.zeros(ids.shape))
