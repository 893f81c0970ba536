import pytest
from compare.writers import World


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    return World(tmp_path_factory.mktemp("words"))


@pytest.fixture(scope="session")
def good(words):
    return words.save("good", words.good)


@pytest.fixture(scope="session")
def weak(words):
    return words.save("weak", words.weak)
