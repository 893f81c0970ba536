from dataclasses import replace
from typing import TYPE_CHECKING

from rich.text import Text

from rewardcli.cli.groups import Json
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output, facts, plain
from rewardcli.services.arguments import GenerateOptions
from rewardcli.units import duration

if TYPE_CHECKING:
    from rewardcli.services.generate import Generation, Sample


def generate(options: GenerateOptions, as_json: Json = False) -> None:
    """Sample text from a model, and steer it with a reward.

    With --reward, the model drafts several candidates of a few tokens at each step, and one is
    drawn at random, favouring those that the reward finds natural. With --best-of, the reward
    chooses among whole samples instead.
    """
    from rewardcli.services.generate import run

    out = Output(as_json)
    with Bar(out) as bar:
        result = run(replace(options, progress=bar))
    _show(out, result)


def _show(out: Output, result: "Generation") -> None:
    samples = result.samples
    if result.output:
        ended = sum(sample.ended for sample in samples)
        count = f"{len(samples):,}" + f", of which the model ended {ended:,}" * (ended > 0)
        rows = [
            ("Samples", count),
            ("Tokens", f"{result.generated_tokens:,} in {duration(result.seconds)}"),
            ("Reward", result.reward),
            ("Saved in", result.output),
        ]
        out.show(facts(row for row in rows if row[1]))
    elif not out.as_json:
        for number, sample in enumerate(samples, 1):
            score = "" if sample.score is None else f", score {sample.score:.3f}"
            if len(samples) > 1:
                title = plain(f"--- {number:,} of {len(samples):,}{score} ---", "cyan")
                out.show(*[""] * (number > 1), title)
            _show_sample(out, sample)
    out.remarks(result.warnings, result.notes)
    out.json(result)


def _show_sample(out: Output, sample: "Sample") -> None:
    """The prompt is dimmed. The terminal wraps the lines, so that the text is copied as it is."""
    if sample.text is None:
        prompt, text = ("".join(f"{i} " for i in ids) for ids in (sample.prompt_ids, sample.ids))
    else:
        prompt, text = sample.prompt or "", sample.text
    if sample.messages:
        prompt = "".join(f"> {line}\n" for line in prompt.split("\n")) + "\n"
    # Tabs are harmless, and code needs them.
    prompt, text = ("\t".join(plain(p).plain for p in part.split("\t")) for part in (prompt, text))
    if out.stdout.is_terminal:
        out.stdout.print(Text.assemble((prompt, "dim"), text), soft_wrap=True)
    else:
        out.write(f"{prompt}{text}\n")
