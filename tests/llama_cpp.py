"""llama.cpp for tests and benchmarks: where it is installed, and models in its GGUF format."""

import json
import os
import shutil
from pathlib import Path

_INSTALLED_BY_CI = Path(__file__).parent.parent / ".llama.cpp"
_GPT2_NAMES = {
    "wte": "token_embd",
    "wpe": "position_embd",
    "ln_f": "output_norm",
    "lm_head": "output",
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
_LLAMA_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def program(name):
    """One of llama.cpp's programs, from $LLAMA_CPP_BIN, .llama.cpp/bin or the PATH, or None."""
    folders = [os.environ.get("LLAMA_CPP_BIN"), _INSTALLED_BY_CI / "bin", os.environ.get("PATH")]
    return shutil.which(name, path=os.pathsep.join(map(str, filter(None, folders))))


def write_gguf(folder, path, tokens=None, end=None):
    """Convert a Hugging Face folder of GPT-2 or Llama to float32 GGUF.

    The vocabulary is the text of each of `tokens`, or else the folder's byte-level tokenizer.json.
    Ids with no entry are padding. `end` is the end-of-text id, by default the folder's.
    """
    import gguf
    from safetensors.torch import load_file

    folder = Path(folder)
    config = json.loads((folder / "config.json").read_text())
    kind = config["model_type"]
    writer = gguf.GGUFWriter(path, kind)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    {"gpt2": _describe_gpt2, "llama": _describe_llama}[kind](writer, config)
    _add_vocabulary(writer, folder, config, tokens, end)
    for file in sorted(folder.glob("*.safetensors")):
        for name, weight in load_file(file).items():
            if not name.endswith((".attn.bias", ".masked_bias", ".inv_freq")):
                writer.add_tensor(*_converted(name, weight.float(), config))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _describe_gpt2(writer, config):
    """llama.cpp always uses the tanh form of GELU, whatever the model was trained with."""
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_block_count(config["n_layer"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])


def _describe_llama(writer, config):
    rope, heads = config.get("rope_parameters") or config, config["num_attention_heads"]
    if config.get("rope_scaling") or rope.get("rope_type", "default") != "default":
        raise ValueError("This converter does not write rotary scaling.")
    head_width = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _converted(name, weight, config):
    stem, kind = name.removeprefix("transformer.").removeprefix("model.").rsplit(".", 1)
    layer, is_gpt2 = "", config["model_type"] == "gpt2"
    if stem.startswith(("h.", "layers.")):
        _, number, stem = stem.split(".", 2)
        layer = f"blk.{number}."
    if is_gpt2 and layer and weight.ndim == 2:
        weight = weight.T
    if stem.endswith(("q_proj", "k_proj")):
        # transformers rotates dimension i of a head with i + d/2, and llama.cpp with its neighbour.
        heads = config["num_attention_heads" if "q_proj" in stem else "num_key_value_heads"]
        weight = weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    own = (_GPT2_NAMES if is_gpt2 else _LLAMA_NAMES)[stem]
    return f"{layer}{own}.{kind}", weight.contiguous().numpy()


def _add_vocabulary(writer, folder, config, tokens, end):
    from gguf import TokenType
    from tokenizers.pre_tokenizers import ByteLevel

    entries, merges = {}, []
    if tokens is not None:
        spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
        entries = {i: (spell(text)[0][0], TokenType.NORMAL) for i, text in enumerate(tokens)}
    elif (folder / "tokenizer.json").is_file():
        saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
        entries = {i: (text, TokenType.NORMAL) for text, i in saved["model"]["vocab"].items()}
        entries |= {t["id"]: (t["content"], TokenType.CONTROL) for t in saved["added_tokens"]}
        merges = [m if isinstance(m, str) else " ".join(m) for m in saved["model"]["merges"]]
    size = config["vocab_size"]
    whole = [entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([text for text, _ in whole])
    writer.add_token_types([kind for _, kind in whole])
    writer.add_token_merges(merges or ["[ ]"])  # llama.cpp wants at least one
    # Where these are missing, llama.cpp takes id 11 for both.
    end = config.get("eos_token_id") if end is None else end
    writer.add_eos_token_id(size - 1 if end is None else end)
    writer.add_bos_token_id(config.get("bos_token_id") or 0)
