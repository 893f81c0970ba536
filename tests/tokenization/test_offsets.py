import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from rewardcli import BaseTokenizer, build_tokenizer

PIECES = ["<unk>", "▁", "a", "b", "é", "▁a", "▁▁", "ab"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def llama_style():
    vocabulary = {piece: i for i, piece in enumerate(PIECES + BYTES)}
    source = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    source.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    source.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return source


def t5_style():
    source = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    source.pre_tokenizer, source.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return source


def bert_style():
    vocabulary = {piece: i for i, piece in enumerate(["[UNK]", "a", "é", "##b", "."])}
    source = Tokenizer(models.WordPiece(vocabulary))
    source.pre_tokenizer, source.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return source


class Bytes(BaseTokenizer):
    """A plug-in that gives only what it must."""

    name, vocab_size = "bytes", 256

    def encode(self, text):
        return list(text.encode())

    def decode(self, ids):
        return bytes(map(int, ids)).decode(errors="replace")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    found = {
        "char": build_tokenizer("char", vocabulary=["a", "é", " ", "ab", "", "\ud800"]),
        "bpe": build_tokenizer("bpe"),
        "byte level": build_tokenizer("hf", path="distilbert/distilgpt2"),
        "ids": build_tokenizer("ids", vocab_size=300),
        "plug-in": Bytes(),
    }
    for style in (llama_style, t5_style, bert_style):
        path = str(tmp_path_factory.mktemp("hf") / "tokenizer.json")
        style().save(path)
        found[style.__name__] = build_tokenizer("hf", path=path)
    return found


@pytest.mark.parametrize(
    ("name", "text", "ends"),
    [
        ("char", "ab éa", [2, 3, 5, 6]),
        ("bpe", "Hello 🦜!", [5, 8, 9, 10, 11]),
        ("byte level", "Hello 🦜!", [5, 8, 9, 10, 11]),
        ("llama_style", "a é€ a", [1, 2, 4, 5, 6, 7, 9]),
        ("t5_style", "é a", [0, 2, 4]),
        ("bert_style", "ab é.", [1, 2, 5, 6]),
        ("plug-in", "aéb", [1, 3, 3, 4]),
    ],
)
def test_ends_worked_by_hand(tokenizers, name, text, ends):
    decoded, found = tokenizers[name].decode_with_ends(tokenizers[name].encode(text))
    assert (decoded, found.tolist()) == (text, ends)


@given(st.lists(st.integers(0, 7) | st.integers(0, 400), max_size=24))
def test_any_ids_end_where_their_own_text_does(tokenizers, numbers):
    for name, tokenizer in tokenizers.items():
        ids = [number % tokenizer.vocab_size for number in numbers]
        text, ends = tokenizer.decode_with_ends(ids)
        data = text.encode(errors="surrogatepass")
        assert text == tokenizer.decode(ids)
        assert len(ends) == len(ids) and [0, *ends][-1] == len(data), name
        assert (np.diff(ends, prepend=0) >= 0).all(), name
        for count, end in enumerate(ends, start=1):
            head = tokenizer.decode(ids[:count])
            if text.startswith(head) and not head.endswith("\ufffd"):
                assert data[:end] == head.encode(errors="surrogatepass"), name


@pytest.mark.parametrize("name", ["bpe", "byte level", "llama_style", "t5_style"])
def test_the_usual_tokenizers_decode_only_once(tokenizers, monkeypatch, name):
    tokenizer, calls = tokenizers[name], []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids: calls.append(ids) or decode(ids))
    tokenizer.decode_with_ends(np.random.default_rng(0).integers(tokenizer.vocab_size, size=5000))
    assert len(calls) == 1
