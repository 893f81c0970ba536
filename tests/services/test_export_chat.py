"""Exported messages, rendered by transformers with real templates, give the ids beside them."""

import json
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
import trl
from tokenizers import ByteLevelBPETokenizer, processors

from rewardcli import build_tokenizer
from rewardcli.dataset import staging
from rewardcli.dataset.manifest import Manifest, RowsRecord
from rewardcli.dataset.negatives import KINDS
from rewardcli.dataset.samples import NaturalRows
from rewardcli.dataset.writer import SplitWriter, publish_dataset
from rewardcli.services.export import export
from rewardcli.tokenization.offsets import common_length

pytestmark = pytest.mark.slow

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
ENDS = {
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gptoss": "<|return|>",
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}
]


def says(content, **more):
    return {"role": "assistant", "content": content, **more}


def calls(a, content="", **more):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": a}}}
    return says(content, tool_calls=[call], **more)


class Chat:
    """A dataset whose rows transformers wrote. A sample is a message, or else its raw text."""

    def __init__(self, folder, name, answers, tools=None, question="How many is {}?"):
        source = (TEMPLATES / f"{name}.jinja").read_text().replace("strftime_now(", "(")
        markers = sorted({"<s>", ENDS[name], *re.findall(r"<\|\w+\|>", source)})
        made = ByteLevelBPETokenizer()
        made.train_from_iterator([source], 500, special_tokens=markers, show_progress=False)
        if name.startswith("llama"):
            bos = [("<s>", made.token_to_id("<s>"))]
            made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=made._tokenizer,
            bos_token="<s>",
            eos_token=ENDS[name],
            chat_template=source,
        )
        self.tokenizer.save_pretrained(folder / "model")
        self.folder, self.end = folder, self.tokenizer.eos_token_id
        ours = build_tokenizer("hf", path=str(folder / "model"))

        exchanges, natural, prompts, x, spans = [], [], [], [], []
        for i, (answer, *samples) in enumerate(answers):
            prompt = [{"role": "user", "content": question.format(i)}]
            exchanges.append(
                {"prompt": prompt, "answer": answer} | ({"tools": tools} if tools else {})
            )
            asked = self.ids(prompt, tools, add_generation_prompt=True)
            natural.append(truth := self.row([*prompt, answer], tools))
            prompts.append(p := common_length(asked, truth))
            for one in samples:
                if isinstance(one, dict):
                    x.append(self.row([*prompt, one], tools))
                else:
                    pieces = [self.tokenizer.encode(t, add_special_tokens=False) for t in one]
                    x.append([*truth[:p], *(i for piece in pieces for i in piece), self.end])
                spans.append((p, common_length(x[-1][:-1], truth), len(x[-1])))
        size = max(map(len, natural + x)) + 8
        padded = [np.array([r + [self.end] * (size - len(r)) for r in rs]) for rs in (natural, x)]
        lengths = np.array(list(map(len, natural)))
        rows = NaturalRows(padded[0], lengths, np.arange(len(natural)) * size, np.array(prompts))
        (work := folder / "data" / staging.WORK).mkdir(parents=True)
        record = RowsRecord(kind="chat", end_ids=[self.end], pad_id=self.end)
        writer = SplitWriter(work, "train", size, ours.vocab_size, len(x) // len(rows), record)
        writer.append(*writer.arrays(padded[1], np.array(spans), rows))
        writer.write_messages(exchanges)
        splits = {"train": writer.record()}
        publish_dataset(work.parent, Manifest(tokenization=ours.info(), splits=splits, rows=record))

    def ids(self, messages, tools, **more):
        return self.tokenizer.apply_chat_template(messages, tools=tools, **more)["input_ids"]

    def row(self, messages, tools):
        ids = self.ids(messages, tools)
        return ids[: len(ids) - ids[::-1].index(self.end)]

    def export(self, layout, **options):
        out = self.folder / layout
        result = export(self.folder / "data", out, layout=layout, **options)
        loaded = datasets.load_dataset(str(out), cache_dir=str(self.folder / "cache"))
        return result, list(loaded["train"])

    def assert_renders(self, row):
        tools = json.loads(row.get("tools", "[]")) or None
        if "messages" in row:
            assert self.row(row["messages"], tools) == row["input_ids"]
        for side in ("chosen", "rejected") if "chosen" in row else ():
            assert self.row(row["prompt"] + row[side], tools) == row[f"{side}_ids"]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("qwen3", "reasoning_content"),
        ("qwen3_5_think", "reasoning_content"),
        ("gptoss", "thinking"),
    ],
)
def test_both_sides_keep_their_reasoning_under_the_same_key(tmp_path, name, key):
    answers = [
        [
            says(f"So it is {n} in all.", **{key: f"We add {n - 7} and 7 to get {n}."}),
            says("So it is none.", **{key: f"We add {n - 7} and 7 to get {n}."}),
            says("Who knows?", **{key: "We add nothing."}),
        ]
        for n in range(20, 28)
    ]
    chat = Chat(tmp_path, name, answers)
    result, pairs = chat.export("pairs", negatives=KINDS)
    sampled = [pair["rejected"][0] for pair in pairs if pair["negative"] == "sampled"]
    assert sampled == [sample for _, *samples in answers for sample in samples]
    assert {pair["negative"] for pair in pairs} == set(KINDS) and not result.warnings
    assert all(pair["rejected"][0].keys() == pair["chosen"][0].keys() for pair in pairs)
    for row in pairs + chat.export("rows", negatives=KINDS)[1]:
        chat.assert_renders(row)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "llama3_1"])
def test_a_sampled_tool_call_is_a_tool_call(tmp_path, name):
    more = {"reasoning_content": "It needs the tool."} if name == "qwen3" else {}
    answers = [[calls(n, **more), calls(77, **more), says("No need.", **more)] for n in (11, 12)]
    if name != "llama3_1":  # which writes no words beside a call
        answers.append([calls(5, words, **more) for words in ("Wait.", "Hold on.", "Well.")])
    chat = Chat(tmp_path, name, answers, TOOLS)
    _, pairs = chat.export("pairs")
    assert [pair["rejected"][0] for pair in pairs] == [s for _, *rest in answers for s in rest]
    for pair in pairs:
        chat.assert_renders(pair)


@pytest.mark.parametrize(
    ("name", "raw"), [("qwen3", "<think>\nIt never closes."), ("llama3_1", "It is trimmed. \n")]
)
def test_an_answer_that_no_message_renders_is_not_exported_as_one(tmp_path, name, raw):
    chat = Chat(tmp_path, name, [[says("Four."), says("Five."), [raw]]])
    result, [pair] = chat.export("pairs")
    assert pair["rejected"] == [says("Five.")]
    assert result.left_out == {"the chat template would write the answer differently": 1}
    assert [row["messages"] is None for row in chat.export("rows")[1]] == [False, True]


def test_a_sample_in_other_tokens_than_the_tokenizers_is_counted(tmp_path):
    chat = Chat(tmp_path, "qwen2_5", [[says("Four."), ["message"], list("message")]])
    result, (same, respelt) = chat.export("pairs")
    assert same["rejected"] == respelt["rejected"] and "In 1 of the" in result.notes[0]
    assert same["rejected_ids"] != respelt["rejected_ids"]
    chat.assert_renders(same)


def test_the_template_that_prepare_was_given_comes_before_the_models(tmp_path):
    chat = Chat(tmp_path, "qwen2_5", [[says("Four."), says("Five.")]] * 2)
    own = tmp_path / "model/chat_template.jinja"
    given = own.rename(tmp_path / "mine.jinja")
    # The model's own template writes only the first row in the same way.
    own.write_text("{% if '1' in messages[0].content %}Other{% endif %}" + given.read_text())
    path = tmp_path / "data/manifest.json"
    inputs = {"inputs": {"chat_template": "mine.jinja"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | inputs))
    result, pairs = chat.export("pairs")
    assert len(pairs) == 2 and "mine.jinja" in result.notes[-1]


def test_a_marker_in_a_users_text_never_becomes_a_special_token(fixtures, tmp_path):
    for layout in ("rows", "pairs", "prompts"):
        result = export(fixtures / "dataset_v3", tmp_path / layout, layout=layout)
        rows = map(json.loads, (tmp_path / layout / "train.jsonl").read_text().splitlines())
        assert not any("<|im_end|>" in str(r.get("prompt") or r.get("messages")) for r in rows)
        assert "special token" in result.left_out_when + "".join(result.warnings)


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("name", ["qwen3_5_think", "llama3_1"])
def test_grpo_gives_its_policy_the_prompt_that_the_reward_reads(tmp_path, name, tools):
    chat = Chat(tmp_path, name, [[says("Four."), says("Five.")]] * 2, tools)
    _, prompts = chat.export("prompts")
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "n_positions": 2048, "vocab_size": 512}
    model, seen, read = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), [], []
    model.transformer.wte.register_forward_pre_hook(lambda _, ids: seen.append(ids[0][0].tolist()))

    def reward(prompt_ids, answer, **_):
        read.append((prompt_ids[0], answer[0]))
        return [0.0] * len(answer)

    settings = {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none"}
    settings |= {"per_device_train_batch_size": 2, "num_generations": 2, "max_steps": 1}
    arguments = trl.GRPOConfig(str(tmp_path / "trl"), max_completion_length=1, **settings)
    data = datasets.Dataset.from_list(prompts[:1])
    trl.GRPOTrainer(model, reward, arguments, data, processing_class=chat.tokenizer).train()
    asked = chat.ids(
        prompts[0].get("conversation", prompts[0]["prompt"]), tools, add_generation_prompt=True
    )
    assert read == [(asked, "Four.")] and seen[0] == asked
