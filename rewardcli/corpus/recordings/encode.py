"""Turns recordings into ids: checks them all, fits on the training split, then encodes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from rewardcli.corpus.layout import Corpus
from rewardcli.corpus.recordings.files import RecordingReader, find_recordings
from rewardcli.corpus.recordings.options import RecordingOptions
from rewardcli.corpus.recordings.sensors import overlap_warnings
from rewardcli.errors import InputError
from rewardcli.files import StrPath
from rewardcli.progress import Progress
from rewardcli.tokenization.base import BaseTokenizer
from rewardcli.tokenization.signal.features import Floats
from rewardcli.tokenization.signal.layout import Layout
from rewardcli.tokenization.signal.patch import reading_recordings
from rewardcli.tokenization.signal.recording import Recording
from rewardcli.tokenization.signal.store import Fitted

_STEP = 1024  # patches between two reports of progress
_PATCHES = 64  # looked at in each channel, spread over the recording
_LEAST_ROWS = 200  # over fewer, a slow signal may well do nothing but rise


@dataclass(frozen=True)
class EncodedRecordings:
    tokens: dict[str, int]
    summary: str
    warnings: tuple[str, ...]
    notes: tuple[str, ...]


def encode_recordings(
    inputs: Sequence[StrPath],
    chosen: BaseTokenizer,
    outputs: Mapping[str, IO[bytes]],
    train_split: float,
    options: RecordingOptions,
    progress: Progress,
) -> EncodedRecordings:
    """Write each split's ids to its file in `outputs`, first fitting the tokenizer if need be."""
    tokenizer = reading_recordings(chosen)
    corpus = find_recordings(inputs)
    read = RecordingReader(options, corpus.groups)
    progress("Reading", 0, 0)
    layout = tokenizer.layout_for(read(corpus.files[0]))
    patches, spans = {}, {}
    for done, path in enumerate(corpus.files, 1):
        recording = read(path)
        patches[path] = len(layout.cut(recording)[0])
        if patches[path]:
            _check_rate(layout, recording)
        if recording.time_span:
            spans[path] = recording.time_span
        progress("Checking", done, len(corpus.files))
    total = sum(patches.values())
    if not total:
        raise InputError(
            f"{corpus} is shorter than one patch ({layout}).",
            "Give longer recordings, or fit with a smaller --tokenizer-option patch_size=N.",
        )
    for_train = _train_patches(corpus, patches, train_split)

    def training() -> Iterator[Recording]:
        for done, path in enumerate(corpus.train):
            progress("Sampling patches", done, len(corpus.train))
            yield layout.part(read(path), 0, for_train[path])

    if tokenizer.needs_fit:
        tokenizer.fit(training(), progress)

    tokens, done = dict.fromkeys(outputs, 0), 0
    doubted: dict[str, list[str]] = {}
    for path in filter(patches.get, corpus.files):
        recording = read(path)
        for kind, warning in _range_warnings(tokenizer.fitted, recording):
            doubted.setdefault(kind, []).append(warning)
        for start in range(0, patches[path], _STEP):
            ids = tokenizer.encode(layout.part(recording, start, min(start + _STEP, patches[path])))
            cut = max(for_train[path] - start, 0) * tokenizer.block_alignment
            for split, part in (("train", ids[:cut]), ("val", ids[cut:])):
                outputs[split].write(part.data)
                tokens[split] += len(part)
            done += len(ids) // tokenizer.block_alignment
            progress("Encoding", done, total, "patches")

    warnings = [
        first + (f" The same is true of {len(rest):,} more of the files." if rest else "")
        for first, *rest in doubted.values()
    ]
    warnings += [*corpus.warnings, *overlap_warnings(spans)]
    if short := tuple(path for path, count in patches.items() if not count):
        warnings.append(f"Shorter than one patch, and left out: {Corpus(short)}.")
    files = sum(len(corpus.groups.get(path, [path])) for path, count in patches.items() if count)
    summary = f"{total:,} patches from {files:,} file{'s' * (files > 1)}, each {layout}"
    return EncodedRecordings(tokens, summary, tuple(warnings), tuple(read.notes))


def _train_patches(corpus: Corpus, patches: Mapping[Path, int], share: float) -> dict[Path, int]:
    """How many of each file's first patches are for training."""
    left = sum(patches[path] for path in corpus.train)
    left = left if corpus.val else int(left * share)
    counts = {}
    for path in corpus.files:
        counts[path] = min(left, patches[path])
        left -= counts[path]
    return counts


def _check_rate(layout: Layout, recording: Recording) -> None:
    """At another sample rate, the same movement would get other ids."""
    ours, theirs = layout.time_step, recording.time_step
    # A factor of 1,000 is a change of unit.
    if ours and theirs and abs(math.remainder(math.log(theirs / ours), math.log(1000))) > 0.1:
        raise InputError(
            f"{recording.name} has another sample rate: its time steps by {theirs:g}, and that of "
            f"the tokenizer's first recording by {ours:g}.",
            "Resample the recordings to one rate.",
            "If only the clocks' units differ, add --ignore-time.",
        )


def _range_warnings(fitted: Fitted, recording: Recording) -> Iterator[tuple[str, str]]:
    """Warnings that a channel may be misread, by kind. The recording holds a patch or more."""
    rising, outside = [], []
    channels = fitted.layout.channels, fitted.layout.cut(recording), fitted.prototypes
    for channel, patches, prototypes in zip(*channels, strict=True):
        samples = patches[:: -(-len(patches) // _PATCHES)].ravel()
        if len(samples) >= _LEAST_ROWS and (samples[1:] > samples[:-1]).all():
            rising.append(channel.label)
        elif _share_outside(samples.astype(np.float32), prototypes) > 0.5:
            outside.append(channel.label)
    if rising:
        yield (
            "clock",
            f"Read as a channel, but only ever rising in {recording.name}, as a clock does: "
            f"{', '.join(rising)}. If it is one, leave it out.",
        )
    if outside:
        yield (
            "range",
            f"Mostly far outside the range that the tokenizer knows, in {recording.name}: "
            f"{', '.join(outside)}. Check the units and the order of the columns.",
        )


def _share_outside(samples: Floats, known: Floats) -> float:
    low, high = known.min(), known.max()
    margin = (high - low) / 2  # a few prototypes do not reach the extremes
    return float(np.mean((samples < low - margin) | (samples > high + margin)))
