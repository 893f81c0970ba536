import numpy as np
import pytest
import torch
from helpers import random_gpt

from rewardcli import InputError
from rewardcli.generation.generator import Generator
from rewardcli.models.decoders.base import Decoder
from rewardcli.models.decoders.compiled.decoder import CompiledDecoder
from rewardcli.models.decoders.dense import gpt_decoder
from rewardcli.models.runtime import Runtime

CPU = torch.device("cpu")


def families(count, context=16):
    """Sequences of any length. Most begin like an earlier one, which may be far away."""
    rng = np.random.default_rng(0)
    sequences, parent, shared = [], [], []
    for i in range(count):
        roots = [j for j in range(i) if not shared[j]]
        parent.append(rng.choice(roots) if roots and rng.random() < 0.8 else i)
        start = sequences[parent[i]] if parent[i] < i else []
        shared.append(rng.integers(len(start) + 1))
        rest = rng.integers(0, 65, rng.integers(context - shared[i] + 1))
        sequences.append([*start[: shared[i]], *rest])
    return sequences, parent, shared


def plain_logits(gpt, sequences, shared):
    pairs = zip(sequences, shared, strict=True)
    return torch.cat([gpt(torch.tensor([ids]))[0, skip:] for ids, skip in pairs if ids])


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["torch", "compiled"])
@pytest.mark.parametrize("spec", [{}, {"rotary_base": 100.0}], ids=["learnt", "rotary"])
@pytest.mark.parametrize("memory", [None, 30_000, 1])
def test_chunks_join_to_the_plain_logits(monkeypatch, kernel, spec, memory):
    monkeypatch.setattr(Decoder, "chunk_tokens", 50)
    gpt, (sequences, parent, shared) = random_gpt(**spec), families(200)
    generator = Generator(gpt_decoder(gpt, Runtime(device=CPU, kernel=kernel)), memory=memory)
    chunks = list(generator.read(sequences, parent, shared))
    assert max(map(len, chunks)) <= 50
    expected = plain_logits(gpt, sequences, shared)
    torch.testing.assert_close(torch.cat(chunks), expected, atol=1e-4, rtol=0)


def test_the_compiled_kernels_run_each_distinct_token_once(monkeypatch):
    decoder, counts = CompiledDecoder(random_gpt(), Runtime(device=torch.device("cpu"))), []
    run = decoder._ops.run
    monkeypatch.setattr(
        decoder._ops, "run", lambda ids, *a, **k: (counts.append(len(ids)), run(ids, *a, **k))[1]
    )
    sequences, parent, shared = families(200)
    list(Generator(decoder).read(sequences, parent, shared))
    assert sum(counts) == sum(map(len, sequences)) - sum(shared)


def test_running_out_of_memory_midway_repeats_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(Decoder, "chunk_tokens", 7)
    gpt, (sequences, parent, shared) = random_gpt(), families(60)
    decoder, failures = gpt_decoder(gpt, Runtime(device=CPU)), []
    read = decoder.read

    def tight(passages):
        for i, chunk in enumerate(read(passages)):
            if i == 1 and len(passages) > 12:
                failures.append(len(passages))
                raise torch.OutOfMemoryError
            yield chunk

    monkeypatch.setattr(decoder, "read", tight)
    logits = torch.cat(list(Generator(decoder).read(sequences, parent, shared)))
    assert len(failures) > 1
    torch.testing.assert_close(logits, plain_logits(gpt, sequences, shared), atol=1e-4, rtol=0)


def test_what_cannot_be_read_is_refused():
    generator = Generator(gpt_decoder(random_gpt(), Runtime(device=CPU)))
    assert list(generator.read([])) == list(generator.read([[]])) == []
    with pytest.raises(InputError, match="context is 16"):
        next(generator.read([[1] * 17]))
    with pytest.raises(ValueError, match="does not begin with 2 ids of sequence 0"):
        next(generator.read([[1, 2, 3], [1, 5, 3]], [0, 0], [0, 2]))
