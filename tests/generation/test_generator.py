import numpy as np
import pytest
import torch
from helpers import (
    gpu_marks,
    naive_continuation,
    naive_probabilities,
    naive_sample,
    ragged_requests,
    random_gpt,
    sample_blocks,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from rewardcli import InputError, ModelError
from rewardcli.generation.draw import Sampling, draw, probabilities
from rewardcli.generation.generator import Generator
from rewardcli.generation.plan import SplitPlan, crossovers
from rewardcli.generation.request import Request, uniforms
from rewardcli.models.architecture import RotaryScaling
from rewardcli.models.decoders.compiled.simd import HAS_FLOAT16, HAS_INT16
from rewardcli.models.decoders.dense import gpt_decoder
from rewardcli.models.runtime import Runtime

CPU = torch.device("cpu")
RUNTIMES = [
    pytest.param(Runtime(device=CPU), id="torch"),
    pytest.param(Runtime(device=CPU, kernel="compiled"), id="compiled"),
    *(
        pytest.param(Runtime(device=torch.device(name)), marks=marks, id=name)
        for name, marks in gpu_marks().items()
    ),
]
LLAMA = {"heads": 4, "kv_heads": 2, "norm": "rms", "swiglu": True, "bias": False}
LLAMA |= {"rotary_base": 100.0, "hidden": 40}
MODELS = {
    "plain": {},
    "rotary": {"rotary_base": 10000.0, "bias": False, "hidden": 50},
    "padded": {"rows": 704, "gelu": "tanh", "width": 24, "heads": 3},
    "llama": LLAMA | {"rotary_scaling": RotaryScaling(kind="linear", factor=2)},
    "qwen": LLAMA | {"head_width": 8, "qkv_bias": True, "qk_norm": True},
    "mistral": LLAMA | {"window": 5},
}
SETTINGS = [{}, {"temperature": 0.6}, {"temperature": 1.7, "top_k": 5}, {"top_p": 0.8}]
SETTINGS.append({"temperature": 1.3, "top_k": 12, "top_p": 0.9})


def keys_for(blocks, size, per_block, seed=1):
    plan = SplitPlan(
        split="train", tokens=blocks * size, block_size=size, per_block=per_block, seed=seed
    )
    return plan.keys(0, blocks)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("settings", [{"temperature": 0}, SETTINGS[0], SETTINGS[-1]], ids=str)
def test_every_token_equals_the_naive_loops(runtime, model, settings):
    gpt = random_gpt(**MODELS[model])
    sampling = Sampling(vocab_size=min(gpt.spec.vocab_size, 650), **settings)
    blocks, keys = np.random.default_rng(0).integers(0, 65, (4, 16)), keys_for(4, 16, 5)
    crossover, numbers = crossovers(keys, 16), uniforms(keys, np.arange(16)).T
    assert {1, 15} <= set(crossover)
    expected = [
        naive_sample(gpt, blocks[i // 5], k, numbers[i], sampling) for i, k in enumerate(crossover)
    ]
    decoder = gpt_decoder(gpt, runtime)
    assert decoder.kernel == runtime.kernel
    for rows_per_batch in (99, 3):
        assert sample_blocks(decoder, blocks, keys, sampling, rows_per_batch).tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("rows", [65, 704])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_tokens_follow_the_models_distribution(runtime, rows, settings):
    gpt = random_gpt(rows=rows, spread=0.4)
    check_distribution(gpt, gpt_decoder(gpt, runtime), Sampling(vocab_size=rows - 5, **settings))


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("model", ["llama", "qwen", "mistral"])
def test_the_llama_familys_tokens_follow_its_distribution(runtime, model):
    gpt = random_gpt(spread=0.4, **MODELS[model])
    check_distribution(gpt, gpt_decoder(gpt, runtime), Sampling(vocab_size=65))


@pytest.mark.skipif(not HAS_FLOAT16, reason="this CPU cannot convert float16")
@pytest.mark.parametrize("model", ["plain", "padded", "qwen"])
@pytest.mark.parametrize("rounding", [(None, "float16"), ("int16", None), ("int16", "float16")])
def test_16_bit_arithmetic_keeps_the_greedy_tokens_and_the_distribution(model, rounding):
    products, kv_cache = rounding
    if products and not HAS_INT16:
        pytest.skip("this CPU has no fast int16 products")
    gpt, greedy = random_gpt(**MODELS[model]), Sampling(vocab_size=65, temperature=0)
    runtime = Runtime(device=CPU, kernel="compiled", products=products, kv_cache=kv_cache)
    decoder = gpt_decoder(gpt, runtime)
    assert (decoder.products, decoder.kv_cache) == rounding
    requests = ragged_requests(40, 65, 16)
    written = [ids.tolist() for ids in Generator(decoder).generate(requests, greedy)]
    assert written == [naive_continuation(gpt, request, greedy) for request in requests]
    check_distribution(gpt, decoder, Sampling(vocab_size=65))


def check_distribution(gpt, decoder, sampling):
    keys = keys_for(1, 3, 12_000)
    samples = sample_blocks(decoder, np.array([[3, 7, 9]]), keys, sampling, 99_999)
    crossover = crossovers(keys, 3)

    def follows(prefix, tokens):
        probs = naive_probabilities(gpt(torch.tensor([prefix]))[0, -1], sampling)
        counts, expected = np.bincount(tokens, minlength=len(probs)), probs * len(tokens)
        assert not counts[probs == 0].any()
        cells = np.where(expected >= 5, np.arange(len(probs)), probs.argmax())  # pools rare tokens
        counts, expected = (np.bincount(cells, v)[np.unique(cells)] for v in (counts, expected))
        assert len(counts) > 1
        assert chisquare(counts, expected).pvalue > 1e-3

    follows([3, 7], samples[crossover == 2, 2])
    early = samples[crossover == 1]
    follows([3], early[:, 1])
    commonest = int(np.bincount(early[:, 1]).argmax())
    follows([3, commonest], early[early[:, 1] == commonest, 2])


def test_long_blocks_share_several_prefill_groups():
    gpt, sampling = random_gpt(context=400, spread=0.1), Sampling(vocab_size=65, temperature=0)
    blocks, keys = np.random.default_rng(0).integers(0, 65, (7, 400)), keys_for(7, 400, 2)
    for kernel in ("torch", "compiled"):
        samples = sample_blocks(
            gpt_decoder(gpt, Runtime(device=CPU, kernel=kernel)), blocks, keys, sampling, 99
        )
        best = gpt(torch.from_numpy(samples)).argmax(-1).numpy()
        for i, k in enumerate(crossovers(keys, 400)):
            assert samples[i].tolist() == [*blocks[i // 2, :k], *best[i, k - 1 : -1]]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_stays_close(precision):
    gpt, blocks, keys = random_gpt(), np.zeros((1, 4), int), keys_for(1, 4, 400)
    exact, half = (
        sample_blocks(
            gpt_decoder(gpt, Runtime(device=CPU, precision=p)),
            blocks,
            keys,
            Sampling(vocab_size=65),
            999,
        )
        for p in ("float32", precision)
    )
    assert (exact == half).mean() > 0.9


def test_padding_is_masked_before_top_k():
    probs = probabilities(torch.tensor([[1.0, 2, 3, 9, 9]]), Sampling(vocab_size=3, top_k=2))
    assert (probs[0] > 0).tolist() == [False, True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(st.integers(2, 1500), st.sampled_from([0, 2**-53, 0.5, 1 - 2**-53]), st.integers(0, 99))
def test_a_token_of_no_weight_is_never_drawn(dtype, size, number, seed):
    logits = torch.randn(1, size, generator=torch.Generator().manual_seed(seed))
    tokens, _ = draw(
        logits, torch.tensor([number], dtype=dtype), Sampling(vocab_size=size, top_k=2)
    )
    assert tokens.item() in logits.topk(2).indices


@given(st.integers(2, 3000), st.floats(0.1, 8), st.floats(0.01, 0.999), st.integers(0, 99))
def test_top_p_keeps_the_tokens_that_a_full_sort_would(size, spread, top_p, seed):
    logits = torch.randn(3, size, generator=torch.Generator().manual_seed(seed)) * spread
    probs = logits.softmax(-1)
    ranked = probs.sort(descending=True).values
    lowest = ranked.gather(-1, (ranked.cumsum(-1)[:, :-1] < top_p).sum(-1, keepdim=True))
    kept = probabilities(logits, Sampling(vocab_size=size, top_p=top_p)) > 0
    assert torch.equal(kept, probs >= lowest)


def test_a_tiny_temperature_is_greedy():
    logits = torch.randn(50, 50_000, generator=torch.Generator().manual_seed(0)) * 100
    tokens, sound = draw(
        logits, torch.rand(50).double(), Sampling(vocab_size=50_000, temperature=1e-300)
    )
    assert sound
    assert torch.equal(tokens, logits.argmax(-1))


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, SETTINGS[-1]], ids=str)
@pytest.mark.parametrize("rows", [65, 704])
def test_logits_that_overflow_stop_the_run(runtime, settings, rows):
    gpt = random_gpt(rows=rows)
    gpt.weights["h.0.mlp.c_proj.weight"] *= 1e38
    gpt.weights["h.0.mlp.c_fc.weight"] *= 1e9
    decoder, sampling = gpt_decoder(gpt, runtime), Sampling(vocab_size=rows, **settings)
    with pytest.raises(ModelError, match="NaN"):
        sample_blocks(decoder, np.zeros((1, 8), int), keys_for(1, 8, 3), sampling, 9)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("model", ["plain", "rotary", "qwen", "mistral"])
@pytest.mark.parametrize("stops", [(), range(0, 65, 4)], ids=["limits", "stops"])
def test_ragged_requests_equal_the_naive_loops(runtime, model, stops):
    gpt, sampling = random_gpt(**MODELS[model]), Sampling(vocab_size=65)
    requests = ragged_requests(40, 65, 16, stops)
    expected = [naive_continuation(gpt, request, sampling) for request in requests]
    assert any(len(ids) < r.limit for ids, r in zip(expected, requests, strict=True)) == bool(stops)
    for memory in (None, 20_000):
        generator, steps = Generator(gpt_decoder(gpt, runtime), memory=memory), []
        written = generator.generate(requests, sampling, steps.append)
        assert [ids.tolist() for ids in written] == expected
        if runtime.device == CPU:  # a finished row is not stepped again
            assert sum(steps) == sum(map(len, expected))
        assert max(steps) <= (12 if memory else 40)


def test_prompts_of_one_text_are_prefilled_once_wherever_they_stand(monkeypatch):
    decoder, batches = gpt_decoder(random_gpt(), Runtime(device=CPU)), []
    prefill = decoder.prefill
    monkeypatch.setattr(decoder, "prefill", lambda *args: (batches.append(args), prefill(*args)))
    prompts = [[1, 2], [5, 6, 7], [1, 2, 3, 4], [5], [1, 2, 3], [1, 9], [5, 6, 7]]
    Generator(decoder).generate([Request(p, 2) for p in prompts], Sampling(vocab_size=65))
    ((texts, _),) = batches
    assert texts[:, :4].tolist() == [[1, 2, 3, 4], [5, 6, 7, 0], [1, 9, 0, 0]]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_generator_takes_a_copy_of_new_weights(runtime):
    generator, newer = Generator(gpt_decoder(random_gpt(), runtime)), random_gpt(seed=1)
    requests, sampling = ragged_requests(5, 65, 16), Sampling(vocab_size=65)
    expected = [naive_continuation(newer, request, sampling) for request in requests]
    generator.load(newer.weights)
    for weight in newer.weights.values():
        weight.zero_()
    assert [ids.tolist() for ids in generator.generate(requests, sampling)] == expected


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (Request([], 1), "empty prompt"),
        (Request([1], -1), "negative"),
        (Request([1, 65], 1), "id 65 is outside"),
        (Request([-1], 1), "id -1 is outside"),
        (Request([1] * 10, 8), "read 17 tokens, but its context is 16"),
    ],
)
def test_a_request_that_the_model_cannot_take_is_refused(request_, message):
    generator = Generator(gpt_decoder(random_gpt(), Runtime(device=CPU)))
    with pytest.raises(InputError, match=message):
        generator.generate([Request([1], 1), request_], Sampling(vocab_size=65))


def test_a_batch_that_runs_out_of_memory_is_halved_until_it_fits(monkeypatch):
    gpt, sampling = random_gpt(), Sampling(vocab_size=65)
    decoder, requests = gpt_decoder(gpt, Runtime(device=CPU)), ragged_requests(20, 65, 16)
    prefill, room, tried = decoder.prefill, 5, []

    def tight(texts, rows):
        tried.append(len(rows.text))
        torch.empty(2**60 if len(rows.text) > room else 0, dtype=torch.uint8)
        prefill(texts, rows)

    monkeypatch.setattr(decoder, "prefill", tight)
    written = Generator(decoder).generate(requests, sampling)
    assert [ids.tolist() for ids in written] == [
        naive_continuation(gpt, request, sampling) for request in requests
    ]
    assert sum(rows > room for rows in tried) == 2  # the size that fitted is remembered
    room = 0
    with pytest.raises(ModelError, match="ran out of memory, even with one sequence"):
        Generator(decoder).generate(requests, sampling)


def test_the_loop_never_reads_from_the_device():
    # Tensors on the meta device hold no values, so any read before the last one would raise early.
    decoder = gpt_decoder(random_gpt(rows=704), Runtime(device=torch.device("meta")))
    sampling, keys, steps = Sampling(vocab_size=700, **SETTINGS[-1]), keys_for(2, 8, 3), []
    with pytest.raises(RuntimeError, match="meta"):
        sample_blocks(decoder, np.zeros((2, 8), int), keys, sampling, 9, steps.append)
    assert sum(steps) == (8 - crossovers(keys, 8)).sum()


def test_cudnn_attention_is_off_while_sampling_and_only_then():
    decoder, allowed = gpt_decoder(random_gpt(), Runtime(device=CPU)), set()

    def note(_):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())

    blocks = np.zeros((1, 16), np.uint16)
    sample_blocks(decoder, blocks, keys_for(1, 16, 2), Sampling(vocab_size=65), 2, note)
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
