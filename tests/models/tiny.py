"""Tiny random models of the architectures in transformers."""

import json

import torch
import transformers

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SMALL | {"num_key_value_heads": 2, "intermediate_size": 50}
TINY = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 40, "tie_word_embeddings": False},
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "gpt_neox": SMALL | {"intermediate_size": 50},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
}


def save_tiny(folder, kind, vocab_size=90, **settings):
    torch.manual_seed(0)
    ends = {"bos_token_id": 1, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=vocab_size,
        initializer_range=0.3,
        **ends,
        **(TINY.get(kind, {}) | settings),
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder, max_shard_size="40KB" if kind == "gpt2" else "1GB")
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
