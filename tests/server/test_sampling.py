"""Each kind of server gives the samples that our own sampler would."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import bins, naive_continuation, naive_probabilities, ragged_requests, write_meta
from llama_cpp import write_gguf
from scipy.stats import chisquare
from server.real import LlamaServer
from server.stand_ins import Sglang, Vllm

import rewardcli
from rewardcli.generation.draw import Sampling
from rewardcli.generation.request import Request
from rewardcli.generation.server import protocols
from rewardcli.generation.server.model import open_served_model
from rewardcli.generation.server.pool import Pool

pytestmark = pytest.mark.slow

# Each of these would change the samples, if a request did not override it.
SPOILERS = ["--repeat-penalty", 3, "--presence-penalty", 2, "--dry-multiplier", 2, "--ignore-eos"]
SPOILERS += ["--typical", 0.3, "--xtc-probability", 1, "--dynatemp-range", 0.9, "--mirostat", 2]
SPOILERS += ["--top-k", 2, "--logit-bias", "5+20", "--reverse-prompt", "e", "--seed", 1]


@pytest.fixture(scope="module", params=["llama.cpp", "vLLM", "SGLang"])
def server(request, world, tmp_path_factory):
    if request.param == "llama.cpp":
        gguf = tmp_path_factory.mktemp("gguf") / "served.gguf"
        made = LlamaServer(write_gguf(world.model, gguf, world.alphabet, world.end), *SPOILERS)
    else:
        made = {"vLLM": Vllm, "SGLang": Sglang}[request.param](world)
    made.software = request.param
    with made:
        yield made


@pytest.fixture
def generator(server, world):
    return open_served_model(world.tokenizer, Pool([server.url], concurrency=8)).generator()


def test_prepare_writes_our_own_greedy_samples(cli, server, world, tmp_path):
    local, served = tmp_path / "local", tmp_path / "served"
    cli("prepare", *world.local_flags(local), "--temperature", 0)
    flags = [*world.flags(f"{server.url}/v1/", served), "--temperature", 0, "--json"]
    report = cli("prepare", *flags).json
    assert bins(served) == bins(local)
    assert (report["device"], report["kernel"]) == ("server", server.software)
    assert report["warnings"] == []

    text = (served / "manifest.json").read_text()
    recorded = json.loads(text)["model"]["server"]
    assert recorded["software"] == server.software and "served" in recorded["model"]
    assert recorded["reproducible"] is False and "127.0.0.1" not in text
    assert "server" not in json.loads((local / "manifest.json").read_text())["model"]
    assert "cannot be reproduced" in cli("inspect", served).stdout
    assert cli("prepare", *flags).json["up_to_date"]
    refusal = cli("prepare", *world.local_flags(served), "--temperature", 0, status=1)
    assert f"on {server.software}" in refusal.stderr


@pytest.mark.parametrize("bos", [None, 1])
def test_only_our_own_stop_ids_end_a_sample(generator, world, bos):
    greedy, generator.bos = Sampling(vocab_size=29, temperature=0), bos

    def network(ids):
        is_hidden = bos is not None and ids[0, 0] != bos
        return world.gpt(torch.cat([torch.tensor([[bos]]), ids], 1) if is_hidden else ids)

    requests = [*ragged_requests(16, 29, 14), Request([3, 7], 6)]
    free = [naive_continuation(network, request, greedy) for request in requests]
    assert bos or any(world.end in new[:-1] for new in free)
    stop = next(i for new in free for i in new[:-1] if i != world.end)
    for request in requests[::2]:
        requests.append(Request(request.prompt, request.limit, stops=(stop,)))
        requests.append(Request(request.prompt, request.limit, stops=(stop, world.end)))
    expected = [naive_continuation(network, request, greedy) for request in requests]
    assert any(len(new) < r.limit for new, r in zip(expected, requests, strict=True))
    assert [new.tolist() for new in generator.generate(requests, greedy)] == expected


def p_value(tokens, probs):
    counts, expected = np.bincount(tokens, minlength=len(probs)), probs * len(tokens)
    if len(counts) > len(probs) or counts[probs == 0].any():
        return 0
    cells = np.where(expected >= 5, np.arange(len(probs)), probs.argmax())  # pools rare tokens
    counts, expected = (np.bincount(cells, v)[np.unique(cells)] for v in (counts, expected))
    assert len(counts) > 1
    return chisquare(counts, expected).pvalue


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 2.5, "top_p": 0.7}, {"temperature": 1.6, "top_k": 6, "top_p": 0.8}],
    ids=str,
)
def test_tokens_follow_the_models_distribution(server, generator, world, settings):
    sampling = Sampling(vocab_size=29, **settings)
    requests = [Request([3, 7], 2, key) for key in range(500)]
    if server.software == "SGLang" and sampling.top_k:
        with pytest.raises(rewardcli.ConfigurationError, match="another distribution"):
            generator.generate(requests[:1], sampling)
        sampling = Sampling(vocab_size=29, temperature=1.6, top_k=6)
    new = np.stack(generator.generate(requests, sampling))

    def probs(prefix, sampling=sampling):
        return naive_probabilities(world.gpt(torch.tensor([prefix]))[0, -1], sampling)

    assert p_value(new[:, 0], probs([3, 7])) > 1e-3
    # The likeliest token is the servers' end-of-text, so this tests the token after one.
    assert p_value(new[new[:, 0] == world.end, 1], probs([3, 7, world.end])) > 1e-3
    # There are enough samples to tell another temperature, or padding that was not masked.
    assert p_value(new[:, 0], probs([3, 7], Sampling(vocab_size=29, temperature=0.7))) < 1e-3
    assert probs([3, 7], Sampling(vocab_size=64))[29:].sum() > 0.2


def test_padding_past_vllms_limit_leaves_the_distribution_as_it_is(world, monkeypatch):
    monkeypatch.setattr(protocols.Vllm, "most_biases", 4)
    requests, sampling = [Request([3, 7], 1, key) for key in range(500)], Sampling(vocab_size=29)
    with Vllm(world) as server:
        server.most_biases = 4
        generator = open_served_model(world.tokenizer, Pool([server.url])).generator()
        new = np.concatenate(generator.generate(requests, sampling))
        assert len(server.sampled) > 550  # Many drew padding, and were drawn again.
        for cut in ({"top_k": 5}, {"top_p": 0.9}):
            with pytest.raises(rewardcli.ConfigurationError, match="another distribution"):
                generator.generate(requests[:1], Sampling(vocab_size=29, **cut))
    logits = world.gpt(torch.tensor([[3, 7]]))[0, -1]
    assert p_value(new, naive_probabilities(logits, sampling)) > 1e-3


def test_vllm_is_never_sent_more_biases_than_it_survives(world, tmp_path):
    folder = shutil.copytree(world.tokenizer, tmp_path / "padded")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 29 + 1069}))
    with Vllm(world) as server:
        server.logits = lambda ids: np.where(np.arange(29 + 1069) < 29, 9.0, 0.0)[None]
        for flags in ({}, {"top_k": 1}):
            result = rewardcli.generate(folder, "a", max_tokens=4, server=server.url, **flags)
            assert result.generated_tokens == 4
        server.logits = lambda ids: np.arange(29 + 1069.0)[None]
        with pytest.raises(rewardcli.ModelError, match="can rule out only 1,024"):
            rewardcli.generate(folder, "a", temperature=0, server=server.url)


def test_generate_writes_our_own_greedy_text_also_past_the_context(cli, server, world):
    flags = ["--prompt", "the old king", "--temperature", 0, "--json", "--max-tokens"]
    local = cli("generate", "--model", world.model, *flags, 14).json["samples"][0]
    served = cli("generate", "--model", world.tokenizer, "--server", server.url, *flags, 24).json
    assert served["samples"][0]["text"].startswith(local["text"])
    assert len(served["samples"][0]["ids"]) == 24 and "Past its context" in served["notes"][0]


def test_the_python_api_draws_different_samples_for_one_prompt(server, world):
    result = rewardcli.generate(world.tokenizer, "a", count=6, max_tokens=10, server=server.url)
    assert len({sample.text for sample in result.samples}) > 3


def test_a_block_may_fill_the_servers_context_and_no_more(cli, server, world, tmp_path):
    most = 26 if server.software == "SGLang" else 32
    flags = ["--model", world.tokenizer, "--server", server.url, "--data", world.data]
    flags += ["--max-blocks", 1, "--samples-per-chunk", 2, "--output-dir", tmp_path / "out"]
    refusal = cli("prepare", *flags, "--block-size", most + 1, status=2).stderr
    assert "the most that the server takes" in refusal
    assert cli("prepare", *flags, "--dry-run", "--json").json["estimated_seconds"] > 0
    assert not (tmp_path / "out").exists()
    assert cli("prepare", *flags, "--json").json["block_size"] == most


def test_another_vocabulary_of_the_same_size_is_refused(cli, server, world, tmp_path):
    folder = shutil.copytree(world.tokenizer, tmp_path / "other")
    write_meta(folder / "meta.pkl", world.alphabet.replace("q", "Q"))
    refusal = cli("generate", "--model", folder, "--server", server.url, "--json", status=1).json
    assert refusal["error"]["type"] == "TokenizationMismatchError"
    assert "id 18 is 'q' there, and 'Q' in the tokenizer" in refusal["error"]["message"]


def test_minutes_times_the_server_once_and_a_repeat_keeps_that_size(cli, world, tmp_path):
    with Vllm(world) as server:
        words = ["prepare", *world.flags(server.url, tmp_path / "out"), "--minutes", 1e-9, "--json"]
        first = cli(*words).json
        assert first["samples"] == {"train": 4, "val": 4} and cli(*words).json["up_to_date"]
        words = ["--from", tmp_path / "out", "--output-dir", tmp_path / "again", "--json"]
        assert cli("prepare", *words, "--server", server.url).json["samples"] == first["samples"]
