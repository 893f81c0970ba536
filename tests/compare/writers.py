"""A made-up language, and small models that write it well, badly, or by heart."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from helpers import checkpoint_of, random_gpt, write_bins, write_meta

from rewardcli.models.transformer import Transformer

ALPHABET = " abcdefghijklmnopqrstuvwxyz"
CONTEXT = 32
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"
# The settings that read each kind of `write_records`.
RECORDS = {
    "documents": {"per_document": True},
    "answers": {"prompt_field": "q", "answer_field": "a", "chat_template": "none"},
    "chat": {},
}


def text_of(words, seed, them=0.0):
    """Words by Zipf's law, of which the share `them` is replaced by that word."""
    rng = np.random.default_rng(0)
    lexicon = ["".join(rng.choice(list(ALPHABET[1:]), rng.integers(2, 6))) for _ in range(60)]
    lexicon[20], chances = "them", 1 / np.arange(4, 64)
    rng = np.random.default_rng(seed)
    drawn = rng.choice(lexicon, words, p=chances / chances.sum())
    return " ".join(np.where(rng.random(words) < them, "them", drawn))


def ids_of(text):
    return np.array([ALPHABET.index(char) for char in text])


def write_records(path, kind, count):
    pairs = [(text_of(3, i), text_of(2 + i % 4, 1000 + i)) for i in range(count)]
    records = {
        "documents": [{"text": f"{q} {a}"} for q, a in pairs],
        "answers": [{"q": q, "a": a} for q, a in pairs],
        "chat": [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
            for q, a in pairs
        ],
    }[kind]
    path.write_text("\n".join(map(json.dumps, records)))
    return path, pairs


def with_tokenizer(folder, kind, text, **settings):
    """A random Hugging Face model, with a tokenizer of its own that is trained on the text."""
    from models.tiny import save_tiny
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator([text], 300, special_tokens=["<|end|>"], show_progress=False)
    context = {"n_positions" if kind == "gpt2" else "max_position_embeddings": 64}
    save_tiny(folder, kind, bpe.get_vocab_size(), **context | settings)
    bpe.save(str(folder / "tokenizer.json"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), eos_token="<|end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    return folder


def trained(gpt, text, steps):
    gpt, ids, rng = gpt.trainable(), ids_of(text), np.random.default_rng(0)
    optimizer = torch.optim.Adam(gpt.parameters(), 0.02)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.02 * min(1, 2 - 2 * step / steps)
        starts = rng.integers(len(ids) - CONTEXT, size=(16, 1))
        rows = torch.from_numpy(ids[starts + np.arange(CONTEXT + 1)])
        optimizer.zero_grad()
        F.cross_entropy(gpt(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
        optimizer.step()
    return Transformer.copied(gpt.spec, gpt.weights)


def scaled(gpt, factor):
    """The same model, with its logits multiplied by `factor`."""
    last = {name: w * factor for name, w in gpt.weights.items() if name.startswith("ln_f")}
    return Transformer(gpt.spec, gpt.weights | last)


class World:
    def __init__(self, folder):
        self.folder, self.train, self.val = folder, text_of(3000, 1), text_of(2500, 2)
        self.data = write_bins(folder / "data/words", ids_of(self.train), ids_of(self.val))
        write_meta(self.data / "meta.pkl", ALPHABET)
        spec = {"layers": 1, "width": 32, "hidden": 64, "spread": 0.05, "rotary_base": 100.0}
        self.weak = trained(random_gpt(len(ALPHABET), CONTEXT, **spec), self.train, 40)
        self.good = trained(self.weak, self.train, 200)

    def save(self, name, gpt):
        path = self.folder / name / "ckpt.pt"
        path.parent.mkdir(exist_ok=True)
        torch.save(checkpoint_of(gpt, dataset="words"), path)
        return path
