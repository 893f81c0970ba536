"""Every chat template that TRL ships, against transformers' `apply_chat_template`."""

import re
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest
from conversations import assistant, byte_tokenizer, conversation, save_tokenizer, user

from rewardcli import TokenizationError
from rewardcli.corpus.records.chat import conversation_of
from rewardcli.corpus.records.record import Record
from rewardcli.tokenization.chat import ChatEncoder
from rewardcli.tokenization.chat_template import TemplateRefusalError, template_for

transformers = pytest.importorskip("transformers")
jinja2 = pytest.importorskip("jinja2")

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"]+?>|<\w+\|>|</?(?:s|assistant|user)>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
KINDS = [
    {"has_system": False, "has_tools": False, "has_reasoning": False},
    {"has_system": True, "has_tools": False, "has_reasoning": True},
    {"has_system": False, "has_tools": True, "has_reasoning": False},
    {"has_system": True, "has_tools": True, "has_reasoning": True},
]


class FixedDate(datetime):
    @classmethod
    def now(cls):
        return cls(2024, 7, 26)


@pytest.mark.slow
@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_ids_are_those_of_transformers_or_the_template_is_refused(path, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FixedDate)
    source = path.read_text(encoding="utf-8")
    special = list(dict.fromkeys(["<eos>", "<bos>", *MARKER.findall(source)]))
    tokenizer = save_tokenizer(tmp_path, source, special, bos_token="<bos>")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(special),
        chat_template=source,
        eos_token="<eos>",
        bos_token="<bos>",
    )
    if path.stem.removesuffix("_training") in ("idefics2", "idefics3", "llava_next", "smolvlm"):
        # These are for images, and read only lists of parts.
        with pytest.raises(
            TokenizationError, match=r"tokenizer_config.json .* simple conversation"
        ):
            ChatEncoder(template_for(tokenizer.info(), None), tokenizer)
        return
    chat = ChatEncoder(template_for(tokenizer.info(), None), tokenizer)

    for seed, kind in enumerate(KINDS):
        talk = conversation_of(Record(conversation(seed, **kind), 1, "line")).written_by(chat)
        for i in talk.answers:
            try:
                (turn,) = chat.turns(talk.messages, [i], talk.tools)
            except TemplateRefusalError:
                assert any(kind.values())
                with pytest.raises((jinja2.TemplateError, TypeError)):
                    theirs.apply_chat_template(talk.messages[: i + 1], tools=talk.tools)
                break
            whole = theirs.apply_chat_template(talk.messages[: i + 1], tools=talk.tools)[
                "input_ids"
            ]
            ids = turn.ids.tolist()
            # A template with no end of turn leaves the last id to the next message.
            assert ids == whole[: len(ids)] or ids[:-1] == whole
            assert ids[-1] in chat.stops
            assert any(kind.values()) or not (turn.lost_in_answer or turn.lost_in_prompt)
            if not turn.lost_in_answer:
                answer = tokenizer.decode(ids[turn.prompt_length :])
                for number in re.findall(r"n\d+", str(talk.messages[i])):
                    assert answer.count(number) == 1

    asked = [user("One?"), assistant("Two."), user("Three?")]
    rendered = theirs.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    again = conversation_of(Record({"prompt": rendered, "completion": "Four."}, 1, "line"))
    assert again.written_by(chat).messages[-4:] == [*asked, assistant("Four.")]
