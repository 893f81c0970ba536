from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare, kstest

from rewardcli.generation.plan import SplitPlan, crossovers
from rewardcli.generation.request import derive, uniforms

PLAN = SplitPlan(split="train", tokens=64_000, block_size=64, per_block=10, seed=42)


def test_the_generator_is_splitmix64():
    # Its published first outputs for the seed 1234567.
    outputs = derive(np.array([1234567], np.uint64), np.arange(2))
    assert outputs.tolist() == [6457827717110365317, 3203168211198807973]


def test_crossovers_are_uniform_and_labels_are_their_share():
    crossover = crossovers(PLAN.keys(0, 1000), 64)
    assert (crossover.min(), crossover.max()) == (1, 63)
    assert chisquare(np.bincount(crossover)[1:]).pvalue > 0.01
    assert PLAN.labels(0, 1000).tolist() == [[k / 64, 1 - k / 64] for k in crossover]


def test_numbers_are_uniform_and_unrelated():
    numbers = uniforms(PLAN.keys(0, 1000), np.arange(8))
    assert kstest(numbers.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(numbers) - np.eye(8)).max() < 0.04
    plans = [PLAN, replace(PLAN, seed=43), replace(PLAN, seed=-1), replace(PLAN, split="val")]
    assert len(np.unique([plan.keys(0, 1000) for plan in plans])) == 40_000


def test_a_sample_keeps_its_key_in_a_smaller_run():
    small = replace(PLAN, max_blocks=4, per_block=3)
    assert small.offsets(0, 4).tolist() == [0, 16_000, 32_000, 48_000]
    assert np.array_equal(small.keys(1, 2), PLAN.keys(250, 251)[:3])


@given(st.integers(0, 300), st.integers(2, 20), st.integers(1, 7), st.none() | st.integers(1, 50))
def test_blocks_are_whole_aligned_and_apart(tokens, size, alignment, cap):
    plan = replace(PLAN, tokens=tokens, block_size=size, alignment=alignment, max_blocks=cap)
    offsets = plan.offsets(0, plan.blocks)
    assert (offsets % alignment == 0).all()
    assert (np.diff([*offsets, tokens]) >= size).all()
    if alignment == 1:
        assert plan.blocks == min(tokens // size, cap or tokens)
