import pytest
from reward import world

from rewardcli.reward.store import open_reward


@pytest.fixture
def trained(tmp_path_factory):
    return world.trained(tmp_path_factory)


@pytest.fixture
def scorer(trained):
    return open_reward(trained.output_dir).scorer


@pytest.fixture
def dataset(tmp_path):
    return world.write_dataset(tmp_path / "data")


@pytest.fixture
def checkpoint(tmp_path):
    return world.write_checkpoint(tmp_path / "base.pt")
