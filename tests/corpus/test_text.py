import contextlib
import io
import json

import numpy as np
import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st

from rewardcli import InputError, RewardDataPrepError, TokenizationError, build_tokenizer, files
from rewardcli.corpus import text as reader
from rewardcli.corpus.encode import cut_into_batches, encode_corpus
from rewardcli.corpus.layout import TextCorpus, corpus_at
from rewardcli.corpus.records.record import TextOptions
from rewardcli.corpus.text import read_pieces

AWKWARD = [" ", "  ", "\n", "\n\n", "\t", "\xa0", "\x1c", "'", "'s", "'ll", "a", "the", "It", "é"]
AWKWARD += ["7", "123", ",", ".", "/", "_", "字", "。", "²", "🙂", "<|endoftext|>", "ab", "b"]
texts = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=60).map("".join)


def other_pattern(name):
    """A later tiktoken encoding's own pattern, over made-up tokens, which need no download."""
    from tiktoken_ext import openai_public

    tokenizer = build_tokenizer("bpe", encoding=name)
    # Merges across every kind of boundary, so that a wrong cut shows in the ids.
    ranks = {bytes([byte]): byte for byte in range(256)}
    for pair in (bytes([a, b]) for a in range(256) for b in range(256)):
        ranks[pair] = len(ranks)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(openai_public, "load_tiktoken_bpe", lambda *args, **kwargs: ranks)
        settings = getattr(openai_public, name)() | {"special_tokens": {}}
    tokenizer._encodings[None] = tiktoken.Encoding(**settings)
    return tokenizer


@pytest.fixture(scope="module")
def tokenizers():
    letters = sorted(set("".join(AWKWARD)))
    return {
        "char": build_tokenizer("char", vocabulary=letters),
        "words": build_tokenizer("char", vocabulary=[*letters, "the", "ab", "bab", "  ", "a a"]),
        "bpe": build_tokenizer("bpe"),
        "cl100k": other_pattern("cl100k_base"),
        "o200k": other_pattern("o200k_base"),
        "hf": build_tokenizer("hf", path="HuggingFaceTB/SmolLM2-135M-Instruct"),
    }


def encoded(corpus, tokenizer, share=0.9, **options):
    outputs = {"train": io.BytesIO(), "val": io.BytesIO()}
    result = encode_corpus(corpus, tokenizer, outputs, share, TextOptions(**options))
    return [np.frombuffer(file.getvalue(), "<u2").tolist() for file in outputs.values()], result


@pytest.mark.slow
@pytest.mark.parametrize("name", ["char", "words", "bpe", "hf"])
@settings(max_examples=60)
@given(text=texts, size=st.integers(2, 12), share=st.floats(0.05, 0.95), special=st.booleans())
def test_chunked_encoding_equals_whole_text_encoding(
    tokenizers, tmp_path, monkeypatch, name, text, size, share, special
):
    if name == "hf":  # it proves each cut on 256 characters a side
        text, size = text * (3000 // len(text)), 600 + size
    monkeypatch.setattr(reader, "PIECE_CHARACTERS", size)
    (tmp_path / "x.txt").write_bytes(text.encode())
    tokenizer, cut = tokenizers[name], int(len(text) * share)
    encode = tokenizer.encode_special if special else tokenizer.encode
    ids, _ = encoded(TextCorpus((tmp_path / "x.txt",)), tokenizer, share, allow_special=special)
    assert ids == [encode(text[:cut]).tolist(), encode(text[cut:]).tolist()]


@pytest.mark.parametrize("name", ["bpe", "cl100k", "o200k"])
@settings(max_examples=200)
@given(text=texts)
def test_every_cut_that_bpe_offers_is_safe(tokenizers, name, text):
    tokenizer = tokenizers[name]
    whole = tokenizer.encode(text).tolist()
    for cut in {tokenizer.cut_point(text, start) for start in range(1, len(text))} - {None}:
        assert [*tokenizer.encode(text[:cut]), *tokenizer.encode(text[cut:])] == whole


@pytest.mark.parametrize("name", ["char", "words", "bpe", "hf"])
def test_long_text_really_is_cut(tokenizers, tmp_path, monkeypatch, name):
    monkeypatch.setattr(reader, "PIECE_CHARACTERS", 1000)
    (tmp_path / "x.txt").write_text("the ab, It.\n" * 1000)
    batches = list(
        cut_into_batches(read_pieces([tmp_path / "x.txt"], TextOptions()), tokenizers[name])
    )
    assert max(len(text) for batch in batches for text in batch) < 2000


def test_a_bom_and_crlf_change_nothing(fixtures, tokenizers):
    clean, saved = (corpus_at(fixtures / "text" / name) for name in ("clean.txt", "bom_crlf.txt"))
    assert encoded(saved, tokenizers["bpe"]) == encoded(clean, tokenizers["bpe"])


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "utf-16-le"])
def test_other_encodings_need_the_flag(fixtures, tmp_path, tokenizers, encoding):
    clean = fixtures / "text/clean.txt"
    (tmp_path / "x.txt").write_bytes(clean.read_text("utf-8").encode(encoding))
    corpus, tokenizer = corpus_at(tmp_path), tokenizers["bpe"]
    with pytest.raises(InputError, match=f"(?s)x.txt is not utf-8.*--encoding {encoding}"):
        encoded(corpus, tokenizer)
    assert encoded(corpus, tokenizer, encoding=encoding) == encoded(corpus_at(clean), tokenizer)


def test_unknown_characters_are_located(tmp_path, tokenizers, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_CHARACTERS", 4)
    (tmp_path / "x.txt").write_text("the\nthe\na€b\n€ z€\n", "utf-8")
    with pytest.raises(TokenizationError) as caught:
        encoded(corpus_at(tmp_path), tokenizers["char"])
    assert f"'€' (U+20AC), 3 times, first in {tmp_path / 'x.txt'}, line 3" in caught.value.message
    assert "'z' (U+007A), 1 time," in caught.value.message


def test_end_of_text_in_the_text_is_ordinary_text_unless_allowed(tmp_path, tokenizers):
    (tmp_path / "x.txt").write_text("a<|endoftext|>" + " b" * 20)
    (train, _), result = encoded(corpus_at(tmp_path), tokenizers["bpe"])
    assert 50256 not in train
    assert "--allow-special" in result.notes[0]
    (train, _), result = encoded(corpus_at(tmp_path), tokenizers["bpe"], allow_special=True)
    assert (train[:2], result.notes) == ([64, 50256], ())


def test_documents_and_named_splits(tmp_path, tokenizers):
    lines = ['\ufeff{"body": "a"}', "", '{"Body": "b"}', '{"body": ""}', '{"body": "a"}']
    (tmp_path / "train_1.jsonl").write_bytes("\r\n".join(lines).encode())
    (tmp_path / "train_2.txt").write_text("b")
    (tmp_path / "VALID.JSONL").write_text('{"body": "a"}\n')
    (tmp_path / "test.txt").write_text("the")
    ids, _ = encoded(corpus_at(tmp_path), tokenizers["bpe"], text_field="body")
    assert ids == [[64, 50256, 65, 50256, 64, 50256, 65], [64]]
    (train, _), _ = encoded(corpus_at(tmp_path), tokenizers["char"], text_field="body")
    assert tokenizers["char"].decode(train) == "abab"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("My corpus", "line 2, is not JSON"),
        ("[" * 100_000, "line 2, is not JSON"),
        ("[1]", "not an object"),
        ('{"content": "a"}', "(?s)\\['content'\\].*--text-field"),
        ('{"text": null}', "is null, not text"),
        (json.dumps({"text": "a" * 200_000}), "line 2, is over the limit"),
    ],
    ids=range(6),
)
def test_faults_in_jsonl_name_the_line(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(files, "WHOLE_FILE_LIMIT", 150_000)
    (tmp_path / "x.jsonl").write_text(f'{{"text": "a"}}\n{line}\n')
    with pytest.raises(InputError, match=message):
        list(read_pieces([tmp_path / "x.jsonl"], TextOptions()))


@given(st.sampled_from(["clean.txt", "speeches.jsonl"]), st.integers(0, 300), st.binary(max_size=6))
def test_altered_files_give_a_result_or_our_error(fixtures, tmp_path, tokenizers, name, at, junk):
    data = (fixtures / "text" / name).read_bytes()
    (tmp_path / name).write_bytes(data[:at] + junk + data[at + 3 : 400])
    with contextlib.suppress(RewardDataPrepError):
        assert any(encoded(corpus_at(tmp_path / name), tokenizers["bpe"])[0])


def test_which_files_of_a_folder_are_used(tmp_path):
    for name in ("hamlet.txt", "the_great_train_robbery.txt", "test.txt"):
        (tmp_path / name).write_text("a")
    corpus = corpus_at(tmp_path)
    assert [path.stem for path in corpus.train] == ["hamlet", "the_great_train_robbery"]
    assert "test.txt" in corpus.warnings[0]
    (tmp_path / "val.txt").write_text("a")
    [warning] = corpus_at(tmp_path).warnings
    assert "hamlet.txt" in warning and "test.txt" in warning


def test_jsonl_called_json(fixtures, tmp_path, tokenizers):
    source = fixtures / "text/speeches.jsonl"
    (tmp_path / "x.json").write_bytes(source.read_bytes())
    ids = [encoded(corpus_at(path), tokenizers["bpe"]) for path in (source, tmp_path / "x.json")]
    assert ids[0] == ids[1]
