import pytest
from compare.writers import World


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    return World(tmp_path_factory.mktemp("tuned-words"))


@pytest.fixture(scope="session")
def good(words):
    return words.save("good", words.good)


@pytest.fixture(scope="session")
def weak(words):
    return words.save("weak", words.weak)


@pytest.fixture
def quick_reward(monkeypatch):
    """For tests of what surrounds the learning."""
    monkeypatch.setattr("rewardcli.reward.boundary.online._FIRST_STEPS", 4)
    monkeypatch.setattr("rewardcli.reward.boundary.online.STEPS", 2)
    monkeypatch.setattr("rewardcli.reward.boundary.online._BATCH_TOKENS", 256)
