"""Writing past the context, against a loop in the manner of nanoGPT's."""

import pytest
import torch
from helpers import cropping_continuation, random_gpt

from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import Generator
from rewardcli.generation.request import Request
from rewardcli.generation.sliding import generate_any_length, tokens_run
from rewardcli.models.bos import with_bos
from rewardcli.models.decoders.dense import gpt_decoder
from rewardcli.models.runtime import Runtime


@pytest.mark.parametrize("bos", [None, 20])
@pytest.mark.parametrize("temperature", [0, 1])
def test_each_token_is_drawn_from_the_last_context_with_its_own_number(temperature, bos):
    gpt = random_gpt(rows=21, context=8)
    generator = Generator(gpt_decoder(gpt, Runtime(device=torch.device("cpu"))))
    generator.bos, sampling = bos, Sampling(vocab_size=20, temperature=temperature)
    requests = [
        Request(list(range(length)), limit, key=2**64 - length - limit, stops=stops)
        for length in (1, 7, 8, 9, 15)
        for limit, stops in ((0, ()), (1, ()), (14, ()), (14, (3, 4)))
    ]
    network, window = (gpt, 8) if bos is None else (with_bos(gpt, bos), 7)
    expected = [cropping_continuation(network, window, r, sampling) for r in requests]
    assert [ids.tolist() for ids in generate_any_length(generator, requests, sampling)] == expected


@pytest.mark.parametrize(("prompt", "limit"), [(3, 4), (3, 6), (3, 7), (8, 1), (20, 5)])
def test_the_work_counts_a_whole_context_for_each_token_past_it(prompt, limit):
    lengths = range(prompt, prompt + limit)
    within = max((n for n in lengths if n <= 8), default=0)
    assert tokens_run(prompt, limit, 8) == within + sum(8 for n in lengths if n > 8)
