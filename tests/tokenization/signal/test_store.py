import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save as tensor_bytes
from tokenization.signal.world import SMALL, load_saved, streams

from rewardcli import (
    ConfigurationError,
    TokenizationError,
    build_tokenizer,
)
from rewardcli.tokenization import debug
from rewardcli.tokenization.registry import restore


@pytest.fixture
def saved(two_streams, tmp_path):
    two_streams.save(tmp_path)
    return tmp_path


def test_a_saved_tokenizer_gives_the_same_ids(two_streams, saved):
    loaded, recording = load_saved(saved), streams(seed=9)
    assert np.array_equal(loaded.encode(recording), two_streams.encode(recording))
    assert debug.describe(loaded) == debug.describe(two_streams)
    assert restore(loaded.info()).fingerprint == two_streams.fingerprint
    assert {path.suffix for path in saved.iterdir()} == {".json", ".safetensors"}


@pytest.mark.slow
def test_showing_ids_needs_neither_torch_nor_scikit_learn(saved):
    code = """
import sys, pathlib, rewardcli.cli.app
assert not any("signal." in name for name in sys.modules)
from rewardcli.tokenization import debug, meta, registry
tokenizer = registry.restore(meta.read_meta(pathlib.Path(sys.argv[1], "meta.json")).info())
tokenizer.decode([0, 1]), tokenizer.traces([0, 1]), debug.describe(tokenizer)
assert any("signal." in name for name in sys.modules)
print({"torch", "sklearn"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code, saved], text=True) == "set()\n"


@pytest.mark.parametrize("name", SMALL)
def test_frozen_version_1_tokenizers_give_the_ids_that_they_gave(fixtures, name):
    """Changing a feature or a stored name takes a new format version, not new fixtures."""
    folder = fixtures / "signal_v1"
    samples = np.loadtxt(folder / "walk.csv", delimiter=",", skiprows=1)[:, 1:]
    ids = [np.fromfile(folder / name / f"{split}.bin", "<u2") for split in ("train", "val")]
    assert np.array_equal(load_saved(folder / name).encode(samples), np.concatenate(ids))


def test_a_fitted_tokenizer_refuses_other_settings(two_streams, saved):
    with pytest.raises(ConfigurationError, match="fitted with codebook_size=32, not 256"):
        build_tokenizer(two_streams.name, path=saved, codebook_size="256")
    other = next(name for name in SMALL if name != two_streams.name)
    with pytest.raises(TokenizationError, match=f"holds a {two_streams.name} tokenizer"):
        build_tokenizer(other, path=saved)


def test_damaged_files_are_refused(saved):
    description, tensors = sorted(saved.glob("signal_tokenizer.*"))
    text, data = description.read_text(), tensors.read_bytes()
    for path, content, message in [
        (tensors, data[:-1] + bytes([data[-1] ^ 1]), "has changed since it was fitted"),
        (tensors, data[:-9], "is damaged"),
        (tensors, tensor_bytes({"a": torch.zeros(1, dtype=torch.float8_e4m3fn)}), "is damaged"),
        (description, b"[]", "is damaged"),
        (description, json.dumps(json.loads(text) | {"format_version": 2}).encode(), "version 2"),
    ]:
        path.write_bytes(content)
        with pytest.raises(TokenizationError, match=message):
            load_saved(saved)
    tensors.unlink()
    with pytest.raises(TokenizationError, match="safetensors is not there"):
        load_saved(saved)
