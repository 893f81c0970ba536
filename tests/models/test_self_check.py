"""Architectures whose batched or cached logits differ from their plain ones."""

import pytest
import torch
import transformers
from helpers import naive_continuation, ragged_requests
from models.tiny import GROUPED, SMALL, save_tiny

from rewardcli import InputError, ModelError
from rewardcli.generation.draw import Sampling
from rewardcli.generation.generator import open_generator
from rewardcli.generation.request import Request
from rewardcli.models.loading import open_model

AWKWARD = {
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "context_length": 16, "rescale_every": 0},
    "recurrent_gemma": GROUPED | {"num_hidden_layers": 3, "lru_width": 32, "pad_token_id": 0},
    "openai-gpt": {"n_embd": 32, "n_layer": 1, "n_head": 4},  # it has no cache at all
    "bloom": {"hidden_size": 32, "n_layer": 1, "n_head": 4},  # it takes no positions
    "opt": SMALL | {"ffn_dim": 40, "word_embed_proj_dim": 32},
    "gemma2": GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 4},
}


def generator_of(folder, **options):
    model = open_model(folder)
    model.bos = None
    return open_generator(model, 0, device="cpu", **options)


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_architectures_sample_as_the_naive_loop_does(tmp_path, kind):
    theirs, sampling = save_tiny(tmp_path, kind, **AWKWARD[kind]), Sampling(vocab_size=90)
    for weight in theirs.parameters():  # some begin with layers of zeros, which would hide a fault
        weight.data += 0.2 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path)
    generator, requests = generator_of(tmp_path), ragged_requests(6, 90, 10, range(0, 90, 5))

    def plain(ids):
        return theirs(ids, use_cache=False).logits

    expected = [naive_continuation(plain, request, sampling) for request in requests]
    assert [ids.tolist() for ids in generator.generate(requests, sampling)] == expected
    logits = torch.cat(list(generator.read([[4, 5, 6], [4, 7]], [0, 0], [0, 1])))
    torch.testing.assert_close(logits[3], plain(torch.tensor([[4, 7]]))[0, 1], atol=1e-4, rtol=0)
    if kind != "recurrent_gemma":  # whose cache depends on the release of transformers
        assert any("without a cache" in note for note in generator.notes) == (
            kind in ("rwkv", "openai-gpt")
        )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ["gpt_neox", "mamba"])
def test_sound_architectures_keep_their_cache(tmp_path, kind, precision):
    save_tiny(tmp_path, kind)
    assert generator_of(tmp_path, precision=precision).notes == ()


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=90, intermediate_size=40, initializer_range=0.3, **SMALL
    )
    transformers.BertLMHeadModel(config).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="may not be a causal language model"):
        generator_of(tmp_path)


def test_no_sequence_passes_the_point_where_rotary_scaling_switches(cli, tmp_path, workspace):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    limits = {"max_position_embeddings": 64, "original_max_position_embeddings": 8}
    theirs = save_tiny(tmp_path, "phi3", **GROUPED, **limits, rope_parameters=rope, pad_token_id=0)
    generator, sampling = generator_of(tmp_path), Sampling(vocab_size=90)
    request = Request([3, 4], 7, key=1)
    expected = naive_continuation(lambda ids: theirs(ids).logits, request, sampling)
    assert generator.generate([request], sampling)[0].tolist() == expected
    with pytest.raises(InputError, match="context is 8"):
        generator.generate([Request([3, 4], 8)], sampling)
    flags = ["--model", tmp_path, "--data", "data/shakespeare_char", "--block-size", 16]
    assert "changes the rotary scaling" in cli("prepare", *flags, status=2).stderr
