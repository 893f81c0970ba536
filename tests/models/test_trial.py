"""int16 products and a float16 KV cache: when they are chosen, and what holds then."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import bins, checkpoint_of, random_gpt, save_checkpoint

from rewardcli.dataset.work import Work
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import Generator
from rewardcli.generation.request import Request
from rewardcli.models import trial
from rewardcli.models.decoders.base import Passage
from rewardcli.models.decoders.compiled.simd import HAS_FLOAT16, HAS_INT16
from rewardcli.models.loading import open_model
from rewardcli.models.runtime import pick_runtime

pytestmark = pytest.mark.skipif(not HAS_FLOAT16, reason="this CPU cannot convert float16")
needs_int16 = pytest.mark.skipif(not HAS_INT16, reason="this CPU has no fast int16 products")

AUTO = pick_runtime(0, "cpu", "auto", "compiled")
TEXTS = list(np.random.default_rng(0).integers(0, 65, (16, 16)))
INT16 = "int16" if HAS_INT16 else None


@pytest.fixture
def chosen(tmp_path):
    def choose(gpt, temperature=1.0, texts=TEXTS, tokens=10**6):
        torch.save(checkpoint_of(gpt), tmp_path / "ckpt.pt")
        decoder = trial.fastest_decoder(open_model(tmp_path), AUTO, texts, tokens, temperature)
        return decoder.products, decoder.kv_cache

    return choose


def test_a_trained_model_stays_within_the_limit_on_its_own_samples(fixtures):
    model = open_model(fixtures / "nanogpt/out-shakespeare-char")
    corpus = np.fromfile(fixtures / "nanogpt/data/shakespeare_char/train.bin", np.uint16, 256)
    decoder = trial.fastest_decoder(model, AUTO, corpus.reshape(-1, 64), 10**6)
    assert (decoder.products, decoder.kv_cache) == (INT16, "float16")

    generator, requests = Generator(decoder), [Request([0], 64, key) for key in range(16)]
    samples = np.stack(generator.generate(requests, Sampling(vocab_size=65)))
    log_q = torch.cat(list(generator.read(samples))).double().log_softmax(-1)
    exact = model.network()(torch.from_numpy(samples)).flatten(0, 1)
    log_p = exact.double().log_softmax(-1)
    nats = (log_p.exp() * (log_p - log_q)).sum(-1).numpy()
    # float32 gives about 1e-12, so the lower limit shows that this run is rounded.
    assert 1e-9 < nats.mean() < trial.MOST_DIVERGENCE
    measured = trial.divergence(exact, decoder, [Passage(ids) for ids in samples], 1.0)
    assert measured == pytest.approx(nats.mean() + 2 * nats.std() / len(nats) ** 0.5, rel=0.01)


def test_keys_that_float16_rounds_too_coarsely_stay_in_float32(chosen):
    gpt = random_gpt()
    assert chosen(gpt) == (INT16, "float16")
    gpt.weights["h.0.attn.c_attn.bias"][16:32] += 3000  # in float32, the softmax cancels this
    assert chosen(gpt) == (INT16, None)


def test_an_outlier_that_int16_rounds_too_coarsely_leaves_the_products_in_float32(chosen):
    gpt = random_gpt()
    gpt.weights["h.0.ln_2.bias"][0] = 3e4  # The next layer ignores it, but it sets the row's step.
    gpt.weights["h.0.mlp.c_fc.weight"][:, 0] = 0
    assert chosen(gpt) == (None, "float16")
    gpt.weights["h.0.attn.c_attn.bias"][16:32] += 3000
    assert chosen(gpt) == (None, None)


def test_a_low_temperature_magnifies_the_rounding(chosen):
    gpt = random_gpt(spread=0.6)
    assert chosen(gpt) == (INT16, "float16")
    assert chosen(gpt, temperature=1e-4) == chosen(gpt, temperature=0) == (None, None)


def test_a_short_job_or_too_little_text_stays_exact(chosen):
    gpt = random_gpt()
    assert chosen(gpt, tokens=1000) == chosen(gpt, texts=TEXTS[:15]) == (None, None)


def test_an_overflow_that_the_trial_does_not_meet_is_still_ruled_out(chosen):
    gpt = random_gpt(rows=66, bias=False, layers=1)
    # Only id 65, which is not in the trial, has the direction that makes one value huge.
    for table in ("wte.weight", "wpe.weight"):
        gpt.weights[table][:, 0] = gpt.weights[table][:, 1]
    gpt.weights["wte.weight"][65, :2] = torch.tensor([3.0, -3.0])
    gpt.weights["h.0.ln_1.weight"][:] = 1
    gpt.weights["h.0.attn.c_attn.weight"][40] = torch.tensor([2.0**15, -(2.0**15), *[0] * 14])
    assert chosen(gpt)[1] is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rewardcli.models.decoders.compiled.decoder._fits_float16", lambda gpt: True)
        assert chosen(gpt)[1] == "float16"


@needs_int16
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox"])  # our transformer, and transformers'
def test_int16_reads_almost_as_float32_does_until_new_weights_come(tmp_path, kind):
    from models.tiny import save_tiny  # `make check-arm` installs no transformers

    save_tiny(tmp_path, kind)
    model, passages = open_model(tmp_path), [Passage(TEXTS[0])]
    rounded, exact = trial.fastest_decoder(model, AUTO, TEXTS, 10**6), model.decoder(AUTO)

    def error():
        with torch.inference_mode():
            return (next(rounded.read(passages)) - next(exact.read(passages))).abs().max()

    assert rounded.products == "int16"
    assert 0 < error() < 0.01
    rounded.load(model.trainable().model.state_dict())
    assert error() == 0


def test_a_cpu_without_fast_int16_keeps_float32_products(chosen, monkeypatch):
    monkeypatch.setattr("rewardcli.models.decoders.compiled.decoder.HAS_INT16", False)
    assert chosen(random_gpt()) == (None, "float16")


@pytest.fixture
def prepare(cli, workspace):
    save_checkpoint("tiny.pt")

    def run(folder, flags="", status=0):
        words = "--model tiny.pt --kernel compiled --max-blocks 30 --samples-per-chunk 40 --json"
        return cli("prepare", *f"{words} --output-dir {folder} {flags}".split(), status=status)

    return run


def arithmetic(record):
    return record["products"], record.get("kv_cache")


def recorded(folder):
    return arithmetic(json.loads(Path(folder, "manifest.json").read_text())["run"])


ROUNDED, EXACT = (INT16 or "float32", "float16"), ("float32", None)


@pytest.mark.slow
def test_auto_rounds_in_a_long_job_and_the_samples_pass_inspection(cli, prepare):
    assert arithmetic(prepare("auto").json) == recorded("auto") == ROUNDED
    assert arithmetic(prepare("auto").json) == ROUNDED
    prepare("batched", "--memory 1MB --threads 2")
    prepare("exact", "--precision float32")
    assert bins("auto") == bins("batched") != bins("exact")
    prepare("greedy", "--temperature 0")
    prepare("short", "--max-blocks 2")
    assert [recorded(folder) for folder in ("exact", "greedy", "short")] == [EXACT] * 3

    checks = cli("inspect", "auto", "--model", "tiny.pt", "--json", status=None).json["checks"]
    assert [check["status"] for check in checks if check["name"] == "model"] == ["pass"]
    refusal = prepare("auto", "--precision float32", status=1).stderr
    assert "a float16 KV cache) and is now float32" in " ".join(refusal.split())


@pytest.fixture(params=["auto", "float32", "cache alone"])
def begin(request, prepare):
    """Runs `prepare` in one of three arithmetics. Release 0.2 had the last."""

    def run(folder, status=0):
        with pytest.MonkeyPatch.context() as patch:
            if request.param == "cache alone":
                patch.setattr(trial, "_CHOICES", [(None, "float16")])
            prepare(folder, "--precision float32" * (request.param == "float32"), status)
        return {"auto": ROUNDED, "float32": EXACT}.get(request.param, ("float32", "float16"))

    return run


def test_a_resumed_or_repeated_run_keeps_the_arithmetic_that_it_began_with(cli, prepare, begin):
    save = Work.save

    def save_and_stop(self, unit, x):
        save(self, unit, x)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Work, "save", save_and_stop)
        begin("resumed", status=130)
    assert 0 < prepare("resumed").json["resumed_samples"] < 1000
    expected = begin("whole")
    cli("prepare", "--from", "whole", "--output-dir", "again", "--memory", "1MB")
    assert bins("resumed") == bins("again") == bins("whole")
    assert recorded("resumed") == recorded("again") == recorded("whole") == expected


def test_top_k_1_is_greedy_and_so_stays_exact(cli, prepare):
    assert arithmetic(prepare("greedy", "--top-k 1").json) == EXACT
    assert arithmetic(prepare("first").json) == ROUNDED
    again = cli("prepare", "--from", "first", "--output-dir", "again", "--top-k", 1, "--json")
    assert arithmetic(again.json) == EXACT


def test_a_repeat_keeps_the_rounding_only_for_the_text_that_was_tried(cli, prepare, monkeypatch):
    prepare("first")
    monkeypatch.setattr(trial, "MOST_DIVERGENCE", 0)  # any new trial fails
    words = ["prepare", "--from", "first", "--output-dir", "again", "--dry-run", "--json"]
    assert arithmetic(cli(*words, "--seed", 1).json) == ROUNDED
    assert arithmetic(cli(*words, "--block-size", 8).json) == EXACT


@needs_int16
def test_int16_does_not_hide_a_slightly_wrong_cached_step(tmp_path, monkeypatch):
    from models.tiny import save_tiny

    from rewardcli.models.decoders.dense import DenseDecoder

    save_tiny(tmp_path, "gpt_neox")
    step = DenseDecoder.step
    monkeypatch.setattr(DenseDecoder, "step", lambda *args, **more: 1.05 * step(*args, **more))
    decoder = trial.fastest_decoder(open_model(tmp_path), AUTO, TEXTS, 10**6)
    assert decoder.products == "int16" and not isinstance(decoder, DenseDecoder)


@needs_int16
def test_a_machine_that_lacks_the_recorded_arithmetic_says_so(cli, prepare, monkeypatch):
    prepare("first")
    monkeypatch.setattr("rewardcli.models.decoders.compiled.decoder.HAS_INT16", False)
    again = cli("prepare", "--from", "first", "--output-dir", "again", "--json").json
    assert arithmetic(again) == recorded("again") == ("float32", "float16")
    assert any("lacks the 16-bit arithmetic" in note for note in again["notes"])
