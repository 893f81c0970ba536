"""A negative may differ from its natural row in content, and in nothing that is easier to see."""

import json
import re
from collections import Counter
from dataclasses import replace
from os.path import commonprefix
from random import Random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rewardcli.dataset.negatives import NegativeMaker
from rewardcli.dataset.samples import NaturalRows
from rewardcli.tokenization.char import CharTokenizer
from rewardcli.tokenization.hf import HfTokenizer

NAMES = ["Anna", "Boris", "Clara", "Dmitri", "Élodie", "Farid", "Greta", "Henrik", "Наташа"]
THINGS = ["apples", "marbles", "postcards", "umbrellas", "crêpes", "notebooks", "sandwiches"]


def problems(count=240):
    random = Random(0)
    for _ in range(count):
        (name, friend), thing = random.sample(NAMES, 2), random.choice(THINGS)
        total = 5 * random.randrange(2, 40)
        question, steps = f"If {name} has {total} {thing} and meets {friend}, how many?\n", []
        for _ in range(random.randint(1, 5)):
            more, verb = 5 * random.randrange(1, 30), random.choice(["finds", "buys", "borrows"])
            steps.append(f"Then {name} {verb} {more} {thing}, which makes {total + more} in all.")
            total += more
        yield question, "\n".join([*steps, f"#### {total}"])


@pytest.fixture(scope="module", params=["char", "bytes", "sentencepiece"])
def tokenizer(request, tmp_path_factory):
    texts = ["".join(problem) for problem in problems()]
    if request.param == "char":
        return CharTokenizer(["\3", *sorted(set("".join(texts)))])
    made, alphabet = Tokenizer(models.BPE()), []
    if request.param == "bytes":
        made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        made.pre_tokenizer, made.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    size = 140 + len(alphabet)  # so small that many words and numbers take several tokens
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["\3"], initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator(texts, trainer)
    made.save(str(path := tmp_path_factory.mktemp("bpe") / "tokenizer.json"))
    return HfTokenizer(str(path))


def rows_of(tokenizer, pairs, end=0, cut_share=0.2):
    """Rows of (prompt, answer), of which the longest are cut off."""
    pairs = list(pairs)
    rows = [[*tokenizer.encode(prompt + answer), end] for prompt, answer in pairs]
    width = int(np.quantile(list(map(len, rows)), 1 - cut_share))
    ids = np.array([(row + [end] * width)[:width] for row in rows])
    prompts = [
        len(commonprefix([list(tokenizer.encode(prompt)), row]))  # noqa: RUF071 - these are ids
        for (prompt, _), row in zip(pairs, rows, strict=True)
    ]
    lengths = np.array([min(len(row), width) for row in rows])
    natural = NaturalRows(ids, lengths, None, np.array(prompts))
    return natural.select(np.flatnonzero(natural.prompt_length < natural.length - 1))


def natural_of(kind, tokenizer):
    """The rows and their end ids."""
    if kind == "answers":
        return rows_of(tokenizer, problems()), [0]
    if kind == "documents":
        return rows_of(tokenizer, (("", "".join(problem)) for problem in problems())), [0]
    ids = np.array(tokenizer.encode("\n\n".join(map("".join, problems()))))
    ids = ids[: len(ids) // 64 * 64].reshape(-1, 64)[:240]
    return NaturalRows(ids, np.full(len(ids), 64), np.arange(len(ids)) * 64), []


def pairs_of(natural, made):
    for ids, (_, k, length), row in zip(made.ids, made.spans, made.row, strict=True):
        yield natural.ids[row, : natural.length[row]].tolist(), ids[:length].tolist(), k


def shortcuts(natural, made, tokenizer):
    """The features, of those that ignore content, by which the negatives can be told."""
    texts = [tokenizer.decode(ids[:n]) for ids, n in zip(natural.ids, natural.length, strict=True)]
    words = {word for text in texts for word in re.findall(r"[^\W\d]+", text)}
    numbers = Counter(number for text in texts for number in re.findall(r"\d+", text))

    def features(ids):
        text, inner = tokenizer.decode(ids), ids[8:-8]
        again = tokenizer.checked(tokenizer.encode_special(text))
        found = re.findall(r"\d+", text)
        return {
            "length": len(ids),
            "ending": (ids[-1] == 0, bool(re.search(r"#### \d+\D?$", text))),
            "broken word": sum(word not in words for word in re.findall(r"[^\W\d]+", text)[:-1]),
            "spelling": str(inner)[1:-1] in str(again),
            "punctuation": len(
                re.findall(r"\.\s[a-z]|[^.?]\n[A-Z#]|[^.?\s] ?(?:Then|####)|\n ", text)
            ),
            "odd number": sum(numbers[number] == 0 for number in found[:-1]),
        }

    leads, pairs = Counter(), list(pairs_of(natural, made))
    for true, false, _ in pairs:
        ours, theirs = features(true), features(false)
        for name in ours:
            leads[name] += (ours[name] > theirs[name]) - (ours[name] < theirs[name])
    # A feature that wins 55% of the pairs, with ties as halves, is a shortcut.
    found = {name for name, lead in leads.items() if abs(lead) > 0.1 * len(pairs)}
    return found | {"equal" for true, false, _ in pairs if true == false}


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["answers", "documents", "blocks"])
@pytest.mark.parametrize("kind", ["displaced", "edited"])
def test_only_content_tells_a_negative_from_its_row(tokenizer, rows, kind):
    natural, end_ids = natural_of(rows, tokenizer)
    made = getattr(NegativeMaker(natural, tokenizer, end_ids), kind)()
    assert len(made) > 0.9 * len(natural)
    assert shortcuts(natural, made, tokenizer) == set()
    assert (made.spans[:, 0] == natural.prompt_length[made.row]).all()
    assert (made.spans[:, 1] >= made.spans[:, 0].clip(min=1)).all()
    for true, false, k in pairs_of(natural, made):
        assert true[:k] == false[:k] and k < len(false)
        assert false.count(0) == true.count(0) and (false[-1] == 0) == (true[-1] == 0)
        if kind == "edited":
            assert true[k] != false[k] and len(true) == len(false)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["displaced", "edited"])
def test_the_same_holds_for_real_solutions(reference, kind):
    lines = (reference / "corpora/gsm8k_train.jsonl").read_text().splitlines()[:300]
    pairs = [(r["question"] + "\n", r["answer"]) for r in map(json.loads, lines)]
    tokenizer = CharTokenizer(["\3", *sorted(set("".join(map("".join, pairs))))])
    natural = rows_of(tokenizer, pairs)
    made = getattr(NegativeMaker(natural, tokenizer, [0]), kind)()
    assert len(made) > 0.9 * len(natural)
    assert shortcuts(natural, made, tokenizer) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tokenizer", "planted"),
    [
        *(("bytes", name) for name in ("length", "ending", "spelling", "odd number", "equal")),
        *(("char", name) for name in ("broken word", "punctuation")),
    ],
    indirect=["tokenizer"],
)
def test_a_planted_shortcut_is_found(tokenizer, planted):
    natural, end_ids = natural_of("answers", tokenizer)
    maker = NegativeMaker(natural, tokenizer, end_ids)
    if planted == "broken word":  # without a tokenizer, any token may start the other text
        made = only("_spliced", NegativeMaker(natural, None, end_ids)).displaced()
    elif planted == "punctuation":  # any gap between words may meet any other
        maker._displacer._seams[...] = maker._displacer._seams > 0
        made = only("_spliced", maker).displaced()
    elif planted == "odd number":
        maker._editor._replacements = lambda row, old, final, random: [old.value[:-1] + "7"]
        made = maker.edited(final=False)
    else:
        made = maker.displaced()
        ids, spans = made.ids.copy(), made.spans.copy()
        for row, (true, false, k), span in zip(ids, pairs_of(natural, made), spans, strict=True):
            letters = [i for c in tokenizer.decode(false[k : k + 3]) for i in tokenizer.encode(c)]
            new = {
                "length": false[:k] + false[k + 2 :],
                "ending": [*false[:-1], false[-2]],
                "spelling": (false[:k] + letters + false[k + 3 :])[: len(row)],
                "equal": true,
            }[planted]
            row[: len(new)], span[2] = new, len(new)
        made = replace(made, ids=ids, spans=spans)
    assert planted in shortcuts(natural, made, tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["displaced", "edited"])
def test_a_negative_depends_on_the_seed_and_its_row_but_not_on_order_or_batch(tokenizer, kind):
    natural = rows_of(tokenizer, problems(60))

    def made(rows=None, draw=0, seed=0, natural=natural):
        found = getattr(NegativeMaker(natural, tokenizer, [0], seed), kind)(rows, draw)
        return {tuple(true): (false, k) for true, false, k in pairs_of(natural, found)}

    together = made()
    assert made(range(40, 60)) | made(range(39, -1, -1)) == together
    assert made(natural=natural.select(np.arange(60)[::-1])) == together
    for other in (made(draw=1), made(seed=1)):
        assert sum(other.get(row) == one for row, one in together.items()) < 30


def test_an_answer_is_replaced_whole_or_from_the_middle_of_a_sentence(tokenizer):
    natural = rows_of(tokenizer, problems(), cut_share=0)
    ways = "_swapped", "_spliced", None
    whole, part, mixed = (only(w, NegativeMaker(natural, tokenizer, [0])).displaced() for w in ways)
    answers = {answer for _, answer in problems()}
    for _, false, _ in pairs_of(natural, whole):
        assert tokenizer.decode(false[:-1]).partition("?\n")[2] in answers
    heads = [tokenizer.decode(false[:k]) for _, false, k in pairs_of(natural, part)]
    assert len(whole) > 200 and sum(head[-1].isalnum() for head in heads) > 100
    assert 0.3 < (mixed.spans[:, 0] == mixed.spans[:, 1]).mean() < 0.7


def only(way, maker):
    """Leaves `maker` one way to displace text."""
    displacer = maker._displacer

    def displace(row, random):
        lenders = displacer._lenders(row, random)
        return next(filter(None, (getattr(displacer, way)(row, i, random) for i in lenders)), None)

    if way:
        displacer.displace = displace
    return maker


def letters(*pairs):
    tokenizer = CharTokenizer(["\3", *sorted(set("0123456789" + "".join(map("".join, pairs))))])
    natural = rows_of(tokenizer, pairs, cut_share=0)

    def texts(kind, way=None, **how):
        maker = only(way, NegativeMaker(natural, tokenizer, [0]))
        made = (getattr(maker, kind)([0], draw, **how) for draw in range(60))
        return {tokenizer.decode(ids[:-1]) for one in made for _, ids, _ in pairs_of(natural, one)}

    return texts


def test_no_row_borrows_an_equal_answer_or_one_to_its_own_prompt():
    texts = letters(("a?", "yes"), ("a?", "yep"), ("b?", "Yes"), ("c?", "yes"), ("d?", "nay"))
    assert texts("displaced") == {"a?nay"}
    assert letters(("a?", "yes"))("displaced") == set()
    assert letters(("a? y", "es"), ("b? n", "ay"))("displaced") == set()


def test_displaced_reasoning_is_closed_once():
    texts = letters(("a?", "a b</think> c d e f g h i j"), ("b?", "m n o p q r s t</think> u v"))
    assert texts("displaced", "_spliced") == {
        "a?a n o p q r s t</think> u v",
        "a?a b</think> c d e f g h i v",
    }


def test_a_passage_comes_from_the_same_document_where_it_has_another():
    words = np.arange(1, 40 * 48 + 1).reshape(40, 48)  # documents of three rows
    words[:, -1] = 0
    natural = NaturalRows(words.reshape(-1, 16), np.full(120, 16), np.arange(120) * 16)
    natural = natural.select(np.random.default_rng(0).permutation(120))
    made = NegativeMaker(natural, None, [0]).displaced()
    unended = made.ids[made.ids[:, -1] != 0]
    assert len(unended) == 80 and ((unended[:, 0] - 1) // 48 == (unended[:, -1] - 1) // 48).all()


def test_the_final_number_changes_alone_or_throughout():
    texts = letters(("2?", "Twice 600 is <<1200>>1,200, not 12000.\n#### 1200"), ("1?", "3450 h"))
    assert texts("edited", final=True) == {
        "2?Twice 600 is <<1200>>1,200, not 12000.\n#### 3450",
        "2?Twice 600 is <<3450>>3,450, not 12000.\n#### 3450",
    }


def test_a_name_changes_once_or_from_there_on_and_no_other_word_does():
    other = ("?", "Then we met Boris, and then left.")
    texts = letters(("Who is Clara?", " Then Clara's 2nd son saw Clara."), other)
    first, second, both = (
        f"Who is Clara? Then {a}'s 2nd son saw {b}."
        for a, b in (("Boris", "Clara"), ("Clara", "Boris"), ("Boris", "Boris"))
    )
    assert texts("edited") == {first, second, both}


def test_text_without_spaces_is_cut_between_characters_and_its_digits_keep_their_script():
    texts = letters(("?", "我有٣个苹果 a"), ("!", "他买了٧本书 b"))
    assert "?我有٧个苹果 a" in texts("edited")
    assert "?我买了٧本书 b" in texts("displaced", "_spliced")


def test_ids_that_are_not_text_are_displaced_in_whole_frames_and_never_edited():
    class Frames(CharTokenizer):
        display_kind, block_alignment = "signal", 4

    natural = NaturalRows(np.arange(160).reshape(10, 16), np.full(10, 16))
    maker = NegativeMaker(natural, Frames(list("ab")))
    made = maker.displaced()
    assert len(made) == 10 and set(made.spans[:, 1]) <= {4, 8, 12}
    assert (made.ids % 16 == np.arange(16)).all()
    assert len(maker.edited()) == 0
    assert len(NegativeMaker(natural.select(np.arange(0)), None).displaced()) == 0
