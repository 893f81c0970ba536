"""Stored reward models give the scores that the release that wrote them gave."""

import pytest
from reward import world

from rewardcli.reward.store import open_reward

TEXTS = [
    "the old king loves gold. my poor fool seeks wine.",
    "the old king loveeksery wilds gole. fo",
    world.imitate(world.prose(150, "x"), 200),
]
SCORES = {
    "reward_v1_base": [0.99230, 0.46552, 0.67025],
    "reward_v2": [0.90479, 0.51876, 0.67307],
}


@pytest.mark.parametrize("name", SCORES)
def test_a_stored_reward_with_language_models_gives_the_same_scores(fixtures, name):
    scores = open_reward(fixtures / name).scorer.scores([world.encode(text) for text in TEXTS])
    assert scores == pytest.approx(SCORES[name], abs=5e-4)
