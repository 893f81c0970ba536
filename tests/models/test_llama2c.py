"""llama2.c's checkpoints, against a forward pass that is written from its description."""

import struct

import numpy as np
import pytest
import torch
from helpers import write_bins
from models.tiny import save_llama2c

from rewardcli import ModelError
from rewardcli.generation.generator import open_generator
from rewardcli.models.loading import open_model

IDS = [5, 80, 3, 3, 41, 17, 66, 9, 0, 23]


def forward(content, ids):
    """In float64, with neighbouring dimensions as the two parts of a complex number."""
    settings = content["model_args"]
    weights = {
        k.removeprefix("_orig_mod."): w.double().numpy() for k, w in content["model"].items()
    }
    size, group = settings["dim"] // settings["n_heads"], settings["n_heads"] // 2
    turns = np.exp(1j * np.outer(range(len(ids)), 10000 ** (-np.arange(0, size, 2) / size)))

    def times(x, name):
        return x @ weights[f"{name}.weight"].T

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    x = weights["tok_embeddings.weight"][ids]
    for layer in (f"layers.{i}" for i in range(settings["n_layers"])):
        normed = norm(x, f"{layer}.attention_norm")
        q, k, v = (
            times(normed, f"{layer}.attention.w{n}").reshape(len(ids), -1, size) for n in "qkv"
        )
        q, k = ((t.view(complex) * turns[:, None]).view(float) for t in (q, k))
        mixed = []
        for head in range(settings["n_heads"]):
            shares = np.tril(np.exp(q[:, head] @ k[:, head // group].T / size**0.5))
            mixed.append(shares / shares.sum(1, keepdims=True) @ v[:, head // group])
        x = x + times(np.hstack(mixed), f"{layer}.attention.wo")
        normed = norm(x, f"{layer}.ffn_norm")
        gate, up = (times(normed, f"{layer}.feed_forward.{n}") for n in ("w1", "w3"))
        x = x + times(gate / (1 + np.exp(-gate)) * up, f"{layer}.feed_forward.w2")
    return times(norm(x, "norm"), "output")


@pytest.mark.parametrize("kernel", ["torch", "compiled"])
def test_logits_match_the_plain_forward_pass(tmp_path, kernel):
    content, model = save_llama2c(tmp_path, prefix="_orig_mod."), open_model(tmp_path)
    assert (model.warnings, model.bos, model.listed_bos, model.context) == ((), None, 1, 32)
    (read,) = open_generator(model, 0, device="cpu", kernel=kernel).read([IDS])
    for logits in (model.network()(torch.tensor([IDS]))[0], read):
        assert np.abs(logits.numpy() - forward(content, IDS)).max() < 1e-4


def test_saving_gives_back_the_same_checkpoint(tmp_path):
    content, model = save_llama2c(tmp_path / "base"), open_model(tmp_path / "base")
    model.save(model.transformer().trainable(), tmp_path)
    saved = torch.load(tmp_path / "ckpt.pt")
    torch.testing.assert_close(saved["model"], content["model"], atol=0, rtol=0)
    assert (saved["model_args"], saved["config"]) == (content["model_args"], content["config"])
    assert saved["model"]["output.weight"].is_set_to(saved["model"]["tok_embeddings.weight"])

    save_llama2c(tmp_path / "other", norm_eps=0.1)
    with pytest.raises(ModelError, match="do not fit the settings"):
        model.save(open_model(tmp_path / "other").transformer(), tmp_path)


def test_unknown_settings_and_weights_are_named(tmp_path):
    content = save_llama2c(tmp_path, wobble=2)
    assert "does not apply: wobble." in open_model(tmp_path).warnings[0]

    def with_tensor(name, tensor):
        torch.save(content | {"model": content["model"] | {name: tensor}}, tmp_path / "ckpt.pt")
        return open_model(tmp_path)

    causal = torch.full((1, 1, 32, 32), -torch.inf).triu(1)  # saved before torch 2.0
    with_tensor("layers.0.attention.mask", causal).network()
    with pytest.raises(ModelError, match="hides earlier tokens"):
        with_tensor("layers.0.attention.mask", causal + causal.mT)
    with pytest.raises(ModelError, match=r"attention\.wq\.bias is unknown"):
        with_tensor("layers.0.attention.wq.bias", torch.ones(32))
    save_llama2c(tmp_path, use_scaled_rope=True)
    with pytest.raises(ModelError, match="use_scaled_rope=True"):
        open_model(tmp_path)


@pytest.mark.parametrize("version", ["first", "first, untied", "later"])
def test_an_export_for_the_c_program_is_named(tmp_path, version):
    weights = save_llama2c(tmp_path)["model"]
    if version != "first, untied":
        del weights["output.weight"]
    sizes = struct.pack("<7i", 32, 96, 2, 4, 2, -90 if "output.weight" in weights else 90, 32)
    floats = sum(weight.numel() for weight in weights.values()) + 32 * 8  # with cosines and sines
    magic = struct.pack("<2i", 0x616B3432, 1) if version == "later" else b""
    (tmp_path / "model.bin").write_bytes(magic + sizes + bytes(4 * floats))
    with pytest.raises(ModelError, match=r"(?s)llama2\.c exported.*ckpt\.pt"):
        open_model(tmp_path / "model.bin")


def test_prepare_takes_it_and_the_classic_recipe_does_not(cli, tmp_path):
    save_llama2c(tmp_path / "model")
    data = write_bins(tmp_path / "data", *np.random.default_rng(0).integers(0, 90, (2, 640)))
    model, out = ["--model", tmp_path / "model"], tmp_path / "out"
    assert (
        cli("prepare", *model, "--data", data, "--output-dir", out, "--json").json["block_size"]
        == 32
    )
    words = ["train", out, *model, "--recipe", "classic", "--output-dir", tmp_path / "reward"]
    assert "GPT-2's design" in cli(*words, status=1).stderr
