import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from quality.synthetic import healthy, old_info, write, write_old

from rewardcli.dataset.reader import open_dataset
from rewardcli.dataset.samples import Samples

SPLITS = healthy((12, 4))
TRAIN = SPLITS["train"]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    home = tmp_path_factory.mktemp("versions")
    folders = write_old(home / "0", SPLITS), write_old(home / "1", SPLITS, old_info())
    return [open_dataset(f).split("train") for f in (*folders, write(home / "2", SPLITS))]


@given(rows=st.lists(st.integers(0, 47), unique=True).map(lambda r: np.array(sorted(r), int)))
def test_every_version_gives_the_same_samples(versions, rows):
    for split in versions:
        for samples in (split.take(rows), split.read(0, 99).select(rows)):
            assert np.array_equal(samples.ids, TRAIN.x[rows])
            assert samples.spans.tolist() == [[0, k, 64] for k in TRAIN.k[rows]]
            assert np.array_equal(samples.is_sampled, TRAIN.is_sampled[rows])
            assert np.array_equal(samples.exact_labels, samples.labels)


@given(rows=st.lists(st.integers(0, 47), unique=True).map(lambda r: np.array(sorted(r), int)))
def test_each_sample_has_the_natural_row_of_its_block(versions, rows):
    for samples in (versions[2].take(rows), versions[2].read(0, 48).select(rows)):
        assert np.array_equal(samples.natural.ids[samples.block], TRAIN.truth[rows])
        assert np.array_equal(samples.natural.offset[samples.block], rows // 4 * 64)
        assert len(samples.natural) == len(set(rows // 4))


def test_without_stored_blocks_the_longest_prefix_stands_for_each(versions):
    samples = versions[0].read(0, 48)
    known = samples.known_natural
    assert samples.natural is None
    assert np.array_equal(samples.block, np.arange(48) // 4)
    assert np.array_equal(known.length, TRAIN.k.reshape(12, 4).max(axis=1))
    assert np.array_equal(known.ids[known.is_natural], TRAIN.natural[known.is_natural])


def test_k_stays_within_the_row_when_a_label_is_damaged():
    labels = np.array([[np.nan, 0], [-1, 2], [np.inf, 0], [0.3, 0.7]], np.float32)
    assert Samples(np.zeros((4, 10), int), labels).k.tolist() == [0, 0, 10, 3]


def test_a_prompt_and_padding_are_neither_natural_nor_sampled():
    spans = np.array([[2, 3, 6], [2, 2, 4]])
    samples = Samples(np.zeros((2, 8), int), np.zeros((2, 2)), given_spans=spans)
    assert samples.exact_labels.tolist() == [[0.25, 0.75], [0, 1]]
    assert [np.flatnonzero(row).tolist() for row in samples.is_sampled] == [[3, 4, 5], [2, 3]]
    assert samples.select([1]).spans.tolist() == [[2, 2, 4]]
