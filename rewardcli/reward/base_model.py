"""Chooses the base model of a reward: the one that wrote the dataset, unless that would mislead."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from rewardcli import hub
from rewardcli.dataset.identify import model_sources
from rewardcli.dataset.reader import Dataset
from rewardcli.metrics import rate
from rewardcli.models.language_model import LanguageModel
from rewardcli.reward.budget import default_tokens
from rewardcli.reward.examples import Examples, spread
from rewardcli.reward.language_models import BASE_TASK, reading_generator
from rewardcli.reward.statistics import LOG_P, statistics_of

_TRIAL_FLOPS, _TRIAL_ROWS, _LEAST_GAP = 3e11, (16, 600), 0.1


def recorded_model(
    dataset: Dataset,
    open_model: Callable[..., LanguageModel],
    device: torch.device,
    is_needed: bool,
) -> tuple[LanguageModel | None, str]:
    """The model that wrote a dataset, or else a sentence on why it is not at hand.

    Unless it `is_needed`, by a judge, it is not downloaded, and not run if it is too large.
    """
    if not (dataset.manifest and (record := dataset.manifest.model)):
        return None, f"{dataset.folder} does not name the model that wrote it."
    named = f"{record.name}, which wrote {dataset.folder},"
    if record.server:  # its weights may be far too large to fetch
        return None, f"{named} ran on a server."
    if record.revision and not (is_needed or hub.has_weights(record.name, record.revision)):
        return None, f"{named} is not in this machine's Hugging Face cache."
    for source in model_sources(dataset):
        with hub.if_at_hand():
            model = open_model(source, revision=record.revision)
            if not (is_needed or default_tokens(model, device)):
                return None, f"{named} is too large to be run here by default."
            if model.sha256() == record.sha256:
                return model, ""
    return None, f"{named} was not found, or has changed."


def follow_writer(base: LanguageModel, datasets: list[Dataset]) -> list[str]:
    """Run the base model as it ran for the dataset that it wrote. Returns warnings about it."""
    made = [(m.model, m.run) for d in datasets if (m := d.manifest) and m.model]
    for writer, run in made:
        # A server's weights have no checksum, so there the name has to do.
        if writer.name == base.name if writer.server else writer.sha256 == base.sha256():
            base.bos = run.bos_id if run else base.bos
            return list(base.warnings)
    other = [
        f"{base.name} is not the model that wrote the samples, which was {w.name}."
        for w, _ in made[:1]
    ]
    return [*base.warnings, *other]


def memorised(
    model: LanguageModel,
    vocab_size: int,
    train: Examples,
    val: Examples,
    device: torch.device,
    precision: str,
) -> float:
    """The share by which its loss is lower on train's natural text than on validation's.

    It is 0 unless that is clear. A reward would learn from such a model that natural text is likely
    text, and held-out blocks of train could not show the mistake.
    """
    count = int(np.clip(_TRIAL_FLOPS / (4 * model.parameters() * train.block_size), *_TRIAL_ROWS))
    generator = reading_generator(model, 0, device, precision)
    read, losses = statistics_of(generator, vocab_size, BASE_TASK), []
    for examples in (train, val):
        rows = examples.natural.select(spread(examples.blocks, count))
        measured = read(rows.unpadded())
        starts = rows.prompt_length.clip(min=1)
        nats = [-values[at:, LOG_P].sum() for values, at in zip(measured, starts, strict=True)]
        losses.append(
            rate(np.array(nats), (rows.length - starts).clip(min=1), np.arange(len(rows)))
        )
    seen, new = losses
    gap = new.value - seen.value
    is_clear = gap > max(_LEAST_GAP * new.value, 3 * np.hypot(seen.error, new.error))
    return gap / new.value if is_clear else 0.0


def pairing_faults(
    base: LanguageModel | None, judge: LanguageModel | None, missing: str
) -> Iterator[str]:
    """Warnings about the two together. `missing` is why `recorded_model` gave none."""
    if missing and not judge:
        yield (
            f"{missing} So the reward will see form only, and not whether a text follows from its "
            "prompt or from its own start. To teach it content, give --model that model, or "
            "another with its tokenizer."
        )
    elif judge and not base:
        yield (
            "A judge works best when it is compared with the model that wrote the samples. To do "
            "that, add --model."
        )
    elif judge and base and judge.sha256() == base.sha256():
        yield (
            f"The judge, {judge.name}, is the same as the base model, so it adds no evidence. "
            "Give --judge a stronger model."
        )
