"""Each feature against a signal whose answer is known."""

import numpy as np
import pytest
from scipy import stats

from rewardcli.tokenization.signal.features import (
    decorrelation_lag,
    frequency,
    geometry,
    statistical,
)


def sine(period, samples, amplitude=1.0, level=0.0):
    return level + amplitude * np.sin(2 * np.pi * np.arange(samples) / period + 0.3)[None]


def values(columns):
    return {name: float(column[0]) for name, column in columns.items()}


def test_statistics_of_a_sine():
    found = values(statistical(sine(100, 1000, amplitude=3, level=7)))
    assert found == pytest.approx(
        {
            "mean": 7,
            "median": 7,
            "minimum": 4,
            "maximum": 10,
            "standard deviation": 3 / np.sqrt(2),
            "interquartile range": 3 * np.sqrt(2),
            "mean step": 4 * 3 / 100,
            "skewness": 0,
            "kurtosis": 1.5,
            "mean crossings": 2 / 100,
            "turning points": 2 / 100,
        },
        rel=0.02,
        abs=1e-9,
    )


def test_shape_agrees_with_scipy():
    patches = np.random.default_rng(0).exponential(size=(5, 80))
    found = statistical(patches)
    assert found["skewness"] == pytest.approx(stats.skew(patches, axis=1))
    assert found["kurtosis"] == pytest.approx(stats.kurtosis(patches, axis=1, fisher=False))


@pytest.mark.parametrize(("cycles", "band"), [(1, 64), (3, 32), (6, 16), (12, 8), (25, 4), (50, 2)])
def test_a_sine_falls_in_its_band_alone(cycles, band):
    found = values(frequency(sine(128 / cycles, 128, amplitude=2, level=5)))
    assert found.pop(f"band to 1/{band}") == pytest.approx(np.sqrt(2))
    assert found.pop("spectral centroid") == pytest.approx(cycles / 128)
    assert found == pytest.approx(dict.fromkeys(found, 0), abs=1e-9)


@pytest.mark.parametrize("samples", [4, 99, 100])
def test_bands_add_up_to_the_variance(samples):
    patches = np.random.default_rng(1).normal(size=(6, samples))
    bands = [column for name, column in frequency(patches).items() if name.startswith("band")]
    assert np.square(bands).sum(0) == pytest.approx(patches.var(1))


def test_a_click_has_a_flat_spectrum():
    found = values(frequency(np.eye(1, 101)))
    assert found["spectral entropy"] == pytest.approx(1)
    assert found["spectral centroid"] == pytest.approx(0.25, abs=0.005)
    assert found["spectral spread"] == pytest.approx(0.5 / np.sqrt(12), abs=0.005)


def test_a_sine_delayed_by_a_quarter_period_is_a_circle():
    found = values(geometry(sine(400, 500, amplitude=3), dimensions=2, delay=100))  # one lap
    assert found["radius"] == pytest.approx(3)
    assert found["extent 1"] == pytest.approx(3 / np.sqrt(2))
    assert found["extent 2"] == pytest.approx(3 / np.sqrt(2))
    assert found["arc length"] == pytest.approx(2 * np.pi * 3, rel=0.005)
    assert found["curvature"] == pytest.approx(1 / 3, rel=0.001)
    # The share of a circle within half a radius of a point on it, among 31 points.
    assert found["recurrence"] == pytest.approx(2 * np.arcsin(1 / 4) / np.pi, abs=0.03)


def test_a_sine_stays_in_a_plane_and_a_ramp_on_a_line():
    assert values(geometry(sine(40, 100), 3, 7))["extent 3"] == 0
    ramp = values(geometry(np.arange(50.0)[None], 3, 5))
    assert ramp["extent 2"] == 0
    assert ramp["curvature"] == pytest.approx(0, abs=1e-6)
    assert ramp["arc length"] == pytest.approx(39 * np.sqrt(3))


@pytest.mark.parametrize("period", [8, 20, 48])
def test_the_delay_of_a_sine_is_a_quarter_period(period):
    assert decorrelation_lag(sine(period, 4000).reshape(-1, 200), longest=50) == period // 4


def test_the_delay_is_one_for_noise_and_capped_for_a_slow_wave():
    assert decorrelation_lag(np.random.default_rng(0).normal(size=(500, 50)), 12) == 1
    assert decorrelation_lag(sine(400, 400), 12) == 12


@pytest.mark.filterwarnings("error")
def test_a_flat_patch_has_a_level_and_nothing_else():
    flat = np.full((1, 30), 0.1)
    found = values({**statistical(flat), **frequency(flat), **geometry(flat, 3, 2)})
    assert found.pop("recurrence") == 1
    assert {round(value, 12) for value in found.values()} == {0, 0.1}
    assert found["standard deviation"] == found["curvature"] == found["spectral centroid"] == 0
