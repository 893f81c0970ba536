"""Llama, SmolLM, Qwen and Mistral folders in our own transformer, against transformers."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import write_bins
from models.tiny import LLAMA_FAMILY, edit_json, save_tiny
from safetensors.torch import load_file, save_file

from rewardcli import MissingExtraError, ModelError
from rewardcli.generation.generator import open_generator
from rewardcli.models.decoders.base import Rows
from rewardcli.models.formats.huggingface import write_pretrained
from rewardcli.models.loading import open_model
from rewardcli.models.runtime import Runtime
from rewardcli.models.transformer import HEAD, Transformer

IDS = torch.randint(90, (2, 40), generator=torch.Generator().manual_seed(0))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ORIGINAL = "original_max_position_embeddings"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 256}


def their_logits(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model(IDS).logits.detach()


def assert_matches(logits, expected):
    assert (logits - expected).abs().max() < 1e-3


def change_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept | changes))


def stepped(decoder, first):
    """The logits from position `first` on, each from one cached step."""
    decoder.prefill(F.pad(IDS, (0, 1)), Rows(np.arange(2), np.full(2, first)))
    return torch.stack([decoder.step(IDS[:, i], i).clone() for i in range(first, 40)], 1)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["torch", "compiled"])
@pytest.mark.parametrize("kind", LLAMA_FAMILY)
def test_logits_match_transformers_whole_and_cached(tmp_path, kind, kernel):
    expected, model = save_tiny(tmp_path, kind)(IDS).logits, open_model(tmp_path)
    assert model.warnings == ()
    assert_matches(model.transformer()(IDS), expected)
    decoder = model.decoder(Runtime(device=torch.device("cpu"), kernel=kernel))
    assert_matches(stepped(decoder, 9), expected[:, 9:])


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_theta": 500.0},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": LLAMA_3 | {ORIGINAL: 64}, "rope_theta": 500.0},
        {"rope_parameters": LLAMA_3 | {ORIGINAL: 512, "rope_theta": 500.0}, ORIGINAL: 64},
        {"rope_scaling": YARN},
        {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "attention_factor": 1.3}},
    ],
    ids=["base", "linear", "llama3", "llama3, new spelling", "yarn", "yarn, with settings"],
)
def test_rotary_settings_are_followed_in_either_spelling(tmp_path, settings):
    unscaled = save_tiny(tmp_path, "llama", head_dim=16)(IDS).logits
    change_config(tmp_path, drop=["rope_parameters"], **settings)
    expected = their_logits(tmp_path)
    assert (expected - unscaled).abs().max() > 0.1
    assert_matches(open_model(tmp_path).transformer()(IDS), expected)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("llama", {"num_key_value_heads": 4}),  # Llama 1 has none of these settings
        ("mistral", {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 4096}),
        ("qwen3", {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}),
    ],
)
def test_absent_settings_take_the_defaults_of_transformers(tmp_path, kind, sizes):
    expected = save_tiny(tmp_path, kind, **sizes)(IDS).logits
    absent = ["num_key_value_heads", "head_dim", "sliding_window", "rope_parameters", "hidden_act"]
    change_config(tmp_path, drop=[*absent, "rms_norm_eps", "tie_word_embeddings", "layer_types"])
    gpt = open_model(tmp_path).transformer()
    assert_matches(gpt(IDS), expected)
    assert gpt.spec.window == sizes.get("sliding_window")


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"mlp_bias": True}, "mlp_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
            "use_sliding_window",
        ),
    ],
)
def test_a_setting_that_we_lack_sends_the_model_to_transformers(
    tmp_path, monkeypatch, kind, settings, named
):
    expected = save_tiny(tmp_path, kind, **settings)(IDS).logits
    assert_matches(open_model(tmp_path).network()(IDS), expected)
    with pytest.raises(ModelError, match=f"{named}, so it runs only through transformers"):
        open_model(tmp_path).transformer()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(MissingExtraError, match=f"{named}, needs the 'hf' extra"):
        open_model(tmp_path).network()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_key_value_heads": 3}, "4 query heads cannot be shared out among its 3"),
        ({"num_key_value_heads": 4}, r"k_proj\.weight is \[16, 32\], not \[32, 32\]"),
        ({"head_dim": 7}, "even width"),
        ({"num_hidden_layers": 10**9}, "too few for 1,000,000,000 layers"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps is 'small'"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"model_type": "qwen2"}, r"q_proj\.bias is missing"),
    ],
)
def test_settings_that_cannot_be_right_are_refused(tmp_path, settings, message):
    save_tiny(tmp_path, "llama")
    edit_json(tmp_path / "config.json", **settings)
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path).network()


def test_bfloat16_shards_run_in_either_precision(tmp_path):
    save_tiny(tmp_path / "full", "qwen3").bfloat16().save_pretrained(
        tmp_path, max_shard_size="20KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    expected, model = their_logits(tmp_path), open_model(tmp_path)
    half = stepped(model.decoder(Runtime(device=torch.device("cpu"), precision="bfloat16")), 9)
    assert 0 < (half - expected[:, 9:]).abs().mean() < 0.05 * expected.std()
    assert_matches(model.network()(IDS), expected)


@pytest.mark.parametrize("stored", ["model.embed_tokens.weight", HEAD])
def test_a_tied_table_is_stored_under_either_name_beside_old_buffers(tmp_path, stored):
    expected = save_tiny(tmp_path, "llama", tie_word_embeddings=True)(IDS).logits
    weights = {key: w.clone() for key, w in load_file(tmp_path / "model.safetensors").items()}
    weights[stored] = weights.pop("model.embed_tokens.weight")
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    save_file(weights, tmp_path / "model.safetensors")
    gpt = open_model(tmp_path).transformer()
    assert gpt.is_tied
    assert_matches(gpt(IDS), expected)


def test_a_long_context_costs_no_memory_until_it_is_used(tmp_path):
    expected = save_tiny(tmp_path, "llama", max_position_embeddings=2**40)(IDS).logits
    generator = open_generator(open_model(tmp_path), 0, device="cpu")
    assert_matches(torch.cat(list(generator.read(IDS.tolist()))), expected.flatten(0, 1))


def test_a_step_reads_each_key_head_once(tmp_path, monkeypatch):
    def record(query, key, *others, **options):
        shapes.add((query.shape[1:3], key.shape[1]))
        return attend(query, key, *others, **options)

    save_tiny(tmp_path, "llama", num_attention_heads=8)
    decoder = open_model(tmp_path).decoder(Runtime(device=torch.device("cpu")))
    attend, shapes = F.scaled_dot_product_attention, set()
    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    stepped(decoder, 0)
    assert shapes == {((2, 4), 2)}  # two key heads, with four queries for each


@pytest.mark.parametrize("kind", ["gpt2", *LLAMA_FAMILY])
def test_a_trained_model_is_saved_as_it_came_and_transformers_agrees(tmp_path, kind):
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    save_tiny(tmp_path / "full", kind).bfloat16().save_pretrained(base)
    (base / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    model = open_model(base)
    gpt = model.transformer().trainable()
    F.cross_entropy(gpt(IDS[:, :-1]).flatten(0, 1), IDS[:, 1:].flatten()).backward()
    assert all(weight.grad.any() for weight in gpt.parameters())
    torch.optim.SGD(gpt.parameters(), 0.1).step()
    tuned.mkdir()
    model.save(gpt, tuned)

    assert (gpt(IDS) - model.network()(IDS)).abs().max() > 0.1
    assert_matches(their_logits(tuned), gpt(IDS))
    assert torch.equal(open_model(tuned).network()(IDS), gpt(IDS))
    assert {path.name for path in tuned.iterdir()} == {path.name for path in base.iterdir()}
    assert open_model(tuned).config == model.config | {"dtype": "float32"}
    old, new = (load_file(folder / "model.safetensors") for folder in (base, tuned))
    assert new.keys() == old.keys()


def test_a_format_refuses_a_model_that_it_does_not_describe(tmp_path):
    save_tiny(tmp_path / "base", "mistral")
    model = open_model(tmp_path / "base")
    for config in (None, model.config | {"sliding_window": 5}):
        with pytest.raises(ModelError, match="a config that describes it"):
            write_pretrained(tmp_path, model.transformer(), config)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


@pytest.mark.slow
def test_smollm_is_ours_and_is_saved_with_its_tokenizer(tmp_path, monkeypatch):
    # Its logits are compared in test_pretrained.py, and its weights would take 540 MB here.
    monkeypatch.setattr("rewardcli.models.formats.huggingface.write_pretrained", lambda *_: None)
    model = open_model(SMOLLM)
    assert (model.warnings, model.bos, type(model.network())) == ((), None, Transformer)
    model.save(model.transformer(), tmp_path)
    messages = [{"role": "user", "content": "Hello"}]
    theirs, ours = (transformers.AutoTokenizer.from_pretrained(name) for name in (SMOLLM, tmp_path))
    assert ours.apply_chat_template(messages) == theirs.apply_chat_template(messages)


@pytest.mark.slow
def test_the_family_needs_no_transformers(tmp_path):
    for kind in LLAMA_FAMILY:
        save_tiny(tmp_path / kind, kind)
    write_bins(tmp_path / "data", *np.random.default_rng(0).integers(0, 90, (2, 32)))
    code = """
import sys
sys.modules["transformers"] = sys.modules["tokenizers"] = None
from rewardcli.cli.app import app
for kind in sys.argv[1:]:
    words = f"prepare --model {kind} --data data --block-size 16 --output-dir out-{kind}"
    assert not app(words.split(), standalone_mode=False)
"""
    words = [sys.executable, "-c", code, *LLAMA_FAMILY]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("out-*/train_x.bin"))) == len(LLAMA_FAMILY)
