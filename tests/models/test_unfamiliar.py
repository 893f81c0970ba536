"""Settings, weights and files of other programs are read correctly, or named."""

import argparse
import dataclasses
import json
import pathlib
import struct

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import checkpoint_of, random_gpt
from models.tiny import edit_json, save_tiny
from safetensors.torch import load_file, save_file

from rewardcli import ModelError
from rewardcli.models.formats.huggingface import write_pretrained
from rewardcli.models.loading import open_model
from rewardcli.models.transformer import HEAD, Transformer

IDS = torch.arange(16)[None]


@pytest.fixture
def opened(tmp_path):
    def save_and_open(content, **model_args):
        if model_args:
            content = content | {"model_args": content["model_args"] | model_args}
        torch.save(content, tmp_path / "ckpt.pt")
        return open_model(tmp_path / "ckpt.pt")

    return save_and_open


@pytest.mark.parametrize("is_tied", [True, False])
def test_mup_multipliers_are_applied(opened, is_tied):
    gpt = random_gpt(layers=1)
    w = gpt.weights
    w[HEAD] = w[HEAD] if is_tied else w[HEAD].flip(0)

    def layer(name, x):
        if "ln_" in name:
            return F.layer_norm(x, (16,), w[f"{name}.weight"], w[f"{name}.bias"])
        return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    x = 3 * (w["wte.weight"][IDS[0]] + w["wpe.weight"])
    qkv = layer("h.0.attn.c_attn", layer("h.0.ln_1", x)).view(16, 3, 2, 8).permute(1, 2, 0, 3)
    mixed = F.scaled_dot_product_attention(*qkv, is_causal=True, scale=1 / 8)
    x = x + layer("h.0.attn.c_proj", mixed.transpose(0, 1).reshape(16, 16)) / 2
    x = x + layer("h.0.mlp.c_proj", F.gelu(layer("h.0.mlp.c_fc", layer("h.0.ln_2", x)))) / 2
    expected = layer("ln_f", x) * 5 / 4 @ w[HEAD].T

    factors = {"mup_input_alpha": 3, "mup_output_alpha": 5.0, "mup_width_multiplier": 4.0}
    factors |= {"depth_multiplier": 4.0, "depth_alpha_exp": 0.5, "mup_disable_hidden_lr_scaling": 1}
    model = opened(checkpoint_of(gpt), mup_enabled=True, depth_alpha_enabled=True, **factors)
    for _ in range(2):
        torch.testing.assert_close(model.network()(IDS)[0], expected, atol=1e-4, rtol=0)
    assert model.warnings == ()
    assert torch.equal(
        opened(checkpoint_of(gpt), mup_enabled=False, **factors).network()(IDS), gpt(IDS)
    )


@pytest.mark.parametrize(
    "setting",
    [
        {"window_size": 4},
        {"use_post_ln": True},
        {"norm_variant_attn": "rmsnorm"},
        {"activation_variant": "relu"},
        {"softmax_variant_attn": "polymax"},
        {"use_nGPT": 1},
        {"causal": False},
    ],
    ids=str,
)
def test_a_setting_that_changes_the_logits_is_refused(opened, setting):
    with pytest.raises(ModelError, match=f"{next(iter(setting))}=.* not implemented"):
        opened(checkpoint_of(random_gpt()), **setting)


def test_only_unknown_settings_are_named(opened):
    quiet = {"dropout": 0.1, "init_std": 0.02, "use_gradient_checkpointing": True, "lr": 1e-3}
    quiet |= {"window_size": None, "norm_type": "LayerNorm", "disable_flash_attention": True}
    assert opened(checkpoint_of(random_gpt()), **quiet).warnings == ()
    (warning,) = opened(checkpoint_of(random_gpt()), **quiet, wobble=2, mode="bert").warnings
    assert "does not apply: wobble, mode." in warning


@pytest.mark.parametrize(
    "name",
    [
        "nanogpt/out-shakespeare-char",
        *(f"checkpoints/{name}.pt" for name in ("rotary", "build_nanogpt", "reward_head")),
    ],
)
def test_the_usual_producers_get_no_warning(reference, name):
    assert open_model(reference / name).warnings == ()


@pytest.mark.parametrize(
    ("name", "buffer", "message"),
    [
        ("attn.bias", torch.ones(1, 1, 16, 16).tril().triu(-3), "hides earlier tokens"),
        ("attn.rotary.inv_freq", torch.ones(4), "not what its rotary settings give"),
    ],
)
def test_a_buffer_that_reveals_another_model_is_refused(opened, name, buffer, message):
    content = checkpoint_of(random_gpt())
    content["model"][f"transformer.h.0.{name}"] = buffer
    with pytest.raises(ModelError, match=message):
        opened(content)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gpt_neox"])
def test_a_folders_unknown_settings_and_weights_are_named(tmp_path, kind):
    save_tiny(tmp_path, kind) if kind != "gpt2" else write_pretrained(tmp_path, random_gpt())
    assert open_model(tmp_path).warnings == ()
    edit_json(tmp_path / "config.json", wobble=2, unsloth_fixed=True, top_k=5)
    (warning,) = open_model(tmp_path).warnings
    assert "does not apply: wobble." in warning

    path = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    save_file(weights | {"gate.weight": torch.ones(2)}, path, {"format": "pt"})
    with pytest.raises(ModelError, match=r"gate\.weight is unknown"):
        open_model(tmp_path).network()

    edit_json(tmp_path / "config.json", mup_embeddings_scale=10.0)
    with pytest.raises(ModelError, match=r"mup_embeddings_scale=10\.0"):
        open_model(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_leftovers_in_well_known_configs_are_not_refused(tmp_path, kind):
    save_tiny(tmp_path, kind)
    edit_json(
        tmp_path / "config.json", use_mrope=False, is_llama_config=True, rope_interleaved=False
    )
    assert open_model(tmp_path).warnings == ()
    edit_json(tmp_path / "config.json", sliding_window=4096, use_mrope=True)
    assert "does not apply: use_mrope, sliding_window=4096." in open_model(tmp_path).warnings[0]


@pytest.mark.parametrize("kind", ["checkpoint", "gpt2", "llama", "gpt_neox"])
def test_float8_weights_run_in_float32(tmp_path, opened, kind):
    def rounded(weights):
        return {name: weight.to(torch.float8_e4m3fn) for name, weight in weights.items()}

    gpt = random_gpt()
    expected = Transformer(gpt.spec, rounded(gpt.weights)).to("cpu")(IDS)
    if kind == "checkpoint":
        content = checkpoint_of(gpt)
        opened(content | {"model": rounded(content["model"])})
    else:
        if kind != "gpt2":
            theirs = save_tiny(tmp_path, kind)
            theirs.load_state_dict(rounded(theirs.state_dict()))
            expected = theirs(IDS).logits
        else:
            write_pretrained(tmp_path, gpt)
        path = tmp_path / "model.safetensors"
        save_file(rounded(load_file(path)), path, {"format": "pt"})
    torch.testing.assert_close(open_model(tmp_path).network()(IDS), expected, atol=1e-4, rtol=0)


def test_integer_weights_are_refused(opened):
    content = checkpoint_of(random_gpt())
    content["model"]["transformer.h.0.mlp.c_fc.weight"] = torch.ones(64, 16, dtype=torch.int8)
    with pytest.raises(ModelError, match=r"c_fc\.weight is stored as torch\.int8"):
        opened(content).network()


@dataclasses.dataclass
class TrainConfig:
    steps: int = 5

    def __setstate__(self, state):
        raise AssertionError("the file's own class was used")


def test_plain_values_of_other_libraries_load_without_their_code(opened):
    gpt = random_gpt()
    extras = {"loss": np.mean([1.5]), "history": np.arange(3), "rng": np.random.get_state()}
    extras |= {"args": argparse.Namespace(out=pathlib.Path("out")), "train": TrainConfig()}
    model = opened(checkpoint_of(gpt) | extras, vocab_size=np.int64(65), bias=np.bool_(True))
    assert torch.equal(model.network()(IDS), gpt(IDS))


@pytest.mark.parametrize(
    ("weights", "prefix", "settings"),
    [
        ("model_state_dict", "", "model_args"),
        ("state_dict", "model.", "hyper_parameters"),  # Lightning
        ("module", "", "model_config"),  # DeepSpeed
    ],
)
def test_weights_under_another_usual_key_load(opened, weights, prefix, settings):
    gpt = random_gpt()
    usual = checkpoint_of(gpt, prefix)
    content = {weights: usual["model"], settings: usual["model_args"], "loss": torch.tensor(1.5)}
    assert torch.equal(opened(content).network()(IDS), gpt(IDS))


def test_a_guessed_activation_is_named(opened):
    content = checkpoint_of(random_gpt())
    settings = content.pop("model_args")
    del settings["bias"]
    assert "tanh approximation is assumed" in opened(content | {"config": settings}).warnings[0]


def test_mingpt_is_named_and_its_hint_works(opened):
    gpt = random_gpt(gelu="tanh", spread=0.6)
    gpt.weights[HEAD] = -gpt.weights[HEAD]
    state = checkpoint_of(gpt)["model"]
    state["transformer.h.0.attn.bias"] = torch.ones(1, 1, 16, 16).tril()
    with pytest.raises(ModelError, match="as minGPT saves") as refusal:
        opened(state)
    arguments = refusal.value.hints[0].partition("torch.save")[2]
    content, _ = eval(arguments, {"state": state, "path": None, "L": 2, "H": 2, "D": 16, "N": 16})
    assert torch.equal(opened(content).network()(IDS), gpt(IDS))


def named(*names):
    return {name: torch.ones(2, 2) for name in names}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (named("transformer.wte.weight", "transformer.h.0.attn.c_q.weight"), "a nanochat"),
        ({"code": "", "model": named("_orig_mod.transformer.h.0.attn.c_q.weight")}, "modded-nano"),
        ({"step": 1, "model": named("embed.weight", "lm_head.weight")}, "modded-nanogpt"),
        (named("tok_embeddings.weight"), "Meta's layout"),
        (named("transformer.h.0.norm_1.weight"), "LitGPT"),
        (named("tok_emb.weight", "pos_emb"), "minGPT's first version"),
        (named("model.embed_tokens.weight"), "save_pretrained"),
        ({"model": named("transformer.h.0.attn.c_attn.lora_A")}, "LoRA"),
        (struct.pack("<2i", 20240326, 5).ljust(1024, b"\0"), r"(?s)llm\.c.*export_hf\.py"),
        (b"GGUF\3\0\0\0", "GGUF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_programs_checkpoints_are_named(tmp_path, content, message):
    path = tmp_path / "model_000650.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(ModelError, match=message) as refusal:
        open_model(path)
    assert refusal.value.hints
    with pytest.raises(ModelError, match=r"but it holds model_000650\.pt"):
        open_model(tmp_path)


@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_is_named_with_its_base_model(tmp_path, has_base):
    if has_base:
        write_pretrained(tmp_path, random_gpt())
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/b"}))
    save_file(named("lora_A.weight"), tmp_path / "adapter_model.safetensors")
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        with pytest.raises(ModelError, match=r"(?s)adapter for a/b.*merge_and_unload"):
            open_model(path)
