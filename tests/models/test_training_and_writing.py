import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import checkpoint_of, random_gpt

from rewardcli import ModelError
from rewardcli.models.formats.huggingface import write_pretrained
from rewardcli.models.formats.nanogpt import write_checkpoint
from rewardcli.models.loading import open_model
from rewardcli.models.transformer import HEAD, Transformer

IDS = torch.arange(32).view(2, 16)


def untied(gpt):
    return Transformer(gpt.spec, gpt.weights | {HEAD: -gpt.weights[HEAD]})


@pytest.mark.parametrize("spec", [{}, {"rotary_base": 100.0, "bias": False}], ids=str)
def test_a_few_steps_lower_the_loss_and_the_tie_survives(tmp_path, spec):
    torch.save(checkpoint_of(random_gpt(**spec)), tmp_path / "base.pt")
    base = open_model(tmp_path / "base.pt").network()
    before, gpt = base(IDS), base.trainable().to("cpu")
    optimizer, losses = torch.optim.Adam(gpt.parameters(), 0.02), []
    for _ in range(15):
        loss = F.cross_entropy(gpt(IDS[:, :-1]).flatten(0, 1), IDS[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert all(weight.grad.any() for weight in gpt.parameters())
    assert len(gpt.parameters()) == len(gpt.weights) - 1
    assert torch.equal(base(IDS), before)

    open_model(tmp_path / "base.pt").save(gpt, tmp_path)
    again = open_model(tmp_path).network()
    assert again.is_tied
    assert torch.equal(again(IDS), gpt(IDS))


@pytest.mark.parametrize("target", [("meta",), ("cpu", torch.bfloat16)], ids=str)
def test_moving_keeps_weights_tied_or_apart_and_trainable(target):
    gpt = random_gpt().trainable()
    assert gpt.to(*target).is_tied
    assert not untied(gpt).to(*target).is_tied
    assert all(w.is_leaf and w.requires_grad for w in gpt.to(*target).parameters())


def test_a_written_checkpoint_has_what_nanogpt_saved(tmp_path, fixtures):
    path = fixtures / "nanogpt/out-shakespeare-char/ckpt.pt"
    gpt = open_model(path).network()
    write_checkpoint(tmp_path / "ckpt.pt", gpt, head={HEAD: gpt.weights[HEAD]}, model_args={})
    ours, theirs = torch.load(tmp_path / "ckpt.pt"), torch.load(path)
    torch.testing.assert_close(ours["model"], dict(theirs["model"]), check_dtype=False)
    # sample.py passes these to GPTConfig, which takes no others.
    fields = {"n_layer", "n_head", "n_embd", "block_size", "vocab_size", "bias", "dropout"}
    assert ours["model_args"].keys() == fields


@pytest.mark.parametrize(
    "gpt",
    [
        random_gpt(),
        random_gpt(bias=False, hidden=20, eps=0.1),
        untied(random_gpt(gelu="tanh", spread=0.6)),
    ],
    ids=["plain", "no biases", "untied"],
)
def test_transformers_loads_a_written_folder_with_equal_logits(tmp_path, gpt):
    write_pretrained(tmp_path, gpt)
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(theirs(IDS).logits, gpt(IDS), atol=5e-5, rtol=0)
    again = open_model(tmp_path).network()
    assert again.is_tied == gpt.is_tied
    torch.testing.assert_close(again(IDS), gpt(IDS), atol=1e-5, rtol=0)


def test_a_format_refuses_a_model_that_it_would_change(tmp_path):
    with pytest.raises(ModelError, match="rotary"):
        write_pretrained(tmp_path, random_gpt(rotary_base=100.0))
    assert not list(tmp_path.iterdir())
