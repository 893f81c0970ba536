"""A written model's folder, as transformers then loads it."""

import json
from pathlib import Path

import pytest
from conversations import CHATML, assistant, save_model, save_tokenizer, tool, user

from rewardcli.models.loading import open_model
from rewardcli.models.side_files import write_what_was_taught
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import template_for

transformers = pytest.importorskip("transformers")

NAMED = {"default": CHATML, "tool_use": "USE " + CHATML, "other": "OTHER"}
LISTED = [{"name": name, "template": text} for name, text in NAMED.items()]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(tokenizer, file=None):
    """Saves the model `m` as if it had been taught chat, and returns how it was asked."""
    model, out = open_model("m"), Path("out")
    chat = ChatEncoder(template_for(tokenizer.info(), "m", file), tokenizer, False, model.end_ids)
    out.mkdir()
    model.save(model.transformer(), out)
    write_what_was_taught(out, tokenizer, chat.template, chat.stops)
    return chat


def assert_is_asked_as_taught(chat):
    theirs = transformers.AutoTokenizer.from_pretrained("out")
    talk = [user("Hi  2."), assistant("Hello."), user("Why?")]
    for tools in (None, [tool("f", "x")]):
        ids = theirs.apply_chat_template(talk, tools=tools, add_generation_prompt=True)["input_ids"]
        assert ids == chat.prompt(talk, tools).tolist()
    stops = transformers.GenerationConfig.from_pretrained("out").eos_token_id
    assert set(stops) == set(chat.stops) == set(open_model("out").end_ids)
    return theirs


@pytest.mark.parametrize("as_files", [False, True])
def test_every_named_template_is_kept(as_files):
    tokenizer = save_model("m", LISTED)
    if as_files:
        transformers.AutoTokenizer.from_pretrained("m").save_pretrained("m")
        assert Path("m/additional_chat_templates/other.jinja").is_file()
    assert assert_is_asked_as_taught(written(tokenizer)).chat_template == NAMED


def test_a_template_file_takes_the_place_of_those_it_overruled():
    tokenizer = save_model("m", LISTED)
    Path("mine.jinja").write_text("MINE {{ eos_token }}" + CHATML)
    theirs = assert_is_asked_as_taught(written(tokenizer, Path("mine.jinja")))
    assert theirs.chat_template.keys() == {"default", "other"}


def test_a_tokenizer_from_elsewhere_is_written_too():
    save_model("m")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        Path("m", name).unlink()
    assert_is_asked_as_taught(written(save_tokenizer("elsewhere")))


def test_the_rest_of_the_generation_config_is_kept():
    tokenizer = save_model("m")
    Path("m/generation_config.json").write_text('{"do_sample": true, "eos_token_id": 7}')
    chat = written(tokenizer)
    found = json.loads(Path("out/generation_config.json").read_text())
    assert found == {"do_sample": True, "eos_token_id": [*chat.stops, 7]}


@pytest.mark.parametrize("settings", [None, {}, {"eos_token_id": 5}, {"eos_token_id": [7, 5]}])
def test_a_models_end_ids_are_those_at_which_transformers_stops(settings):
    save_model("m")
    path = Path("m/generation_config.json")
    path.unlink() if settings is None else path.write_text(json.dumps(settings))
    theirs = transformers.AutoModelForCausalLM.from_pretrained("m")
    stops = theirs._prepare_generation_config(None)[0].eos_token_id
    expected = [] if stops is None else stops if isinstance(stops, list) else [stops]
    assert list(open_model("m").end_ids) == expected
