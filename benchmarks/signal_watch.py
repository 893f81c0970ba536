"""Do the ids keep what matters? Classify smartwatch recordings from their id histograms.

The data is seglearn's (David Burns, BSD): 140 recordings of 7 shoulder exercises by 10 subjects,
6 channels at 50 Hz. Tokenizer and classifier are fitted on subjects 1-7 and scored on 8-10.

    python benchmarks/signal_watch.py                # the score on subjects 8-10
    python benchmarks/signal_watch.py --search NAME  # how CHOSEN was chosen, on subjects 1-7 alone
"""

import argparse
from itertools import compress, product

import numpy as np
from seglearn.datasets import load_watch
from sklearn.linear_model import LogisticRegression

from rewardcli import build_tokenizer

SEARCHED = {
    "conv": {"patch_size": (25, 50, 100), "codebook_size": (256,)},  # slow to fit
    "processor_based": {"patch_size": (10, 25, 50, 100), "codebook_size": (64, 256, 1024)},
    "phase_space": {"patch_size": (10, 25, 50, 100), "codebook_size": (64, 256, 1024)},
}
CHOSEN = {  # each search's best by channel
    "conv": {"patch_size": 50, "codebook_size": 256},
    "processor_based": {"patch_size": 10, "codebook_size": 64},
    "phase_space": {"patch_size": 25, "codebook_size": 64},
}
LAST_TRAINING_SUBJECT = 7


def histograms(tokenizer, recordings):
    """The square roots of each id's share of a recording: for each channel, and over all."""
    channels = tokenizer.block_alignment
    counts = np.zeros((len(recordings), channels, tokenizer.vocab_size))
    for row, recording in zip(counts, recordings, strict=True):
        np.add.at(row, (np.arange(channels), tokenizer.encode(recording).reshape(-1, channels)), 1)
    tables = counts.reshape(len(recordings), -1), counts.sum(1)
    return [np.sqrt(table / table.sum(1, keepdims=True)) for table in tables]


def correct(table, exercises, train, test):
    classifier = LogisticRegression(C=100, max_iter=1000).fit(table[train], exercises[train])
    return int((classifier.predict(table[test]) == exercises[test]).sum())


def fitted(name, options, recordings):
    tokenizer = build_tokenizer(name, **options)
    tokenizer.fit(recordings)
    return tokenizer


def label(name, options):
    return f"{name:16} {options['patch_size']:5} {options['codebook_size']:5}"


def search(name, recordings, exercises, subjects):
    """Leaves out one subject at a time from the classifier; the tokenizer sees no labels."""
    for values in product(*SEARCHED[name].values()):
        options = dict(zip(SEARCHED[name], values, strict=True))
        by_channel, pooled = (
            sum(correct(table, exercises, subjects != s, subjects == s) for s in set(subjects))
            / len(recordings)
            for table in histograms(fitted(name, options, recordings), recordings)
        )
        print(f"{label(name, options)} {by_channel:14.1%} {pooled:14.1%}", flush=True)


def score(name, recordings, exercises, train):
    tokenizer = fitted(name, CHOSEN[name], list(compress(recordings, train)))
    right = [correct(t, exercises, train, ~train) for t in histograms(tokenizer, recordings)]
    total = int((~train).sum())
    cells = " ".join(f"{f'{n / total:.1%} ({n}/{total})':>14}" for n in right)
    print(label(name, CHOSEN[name]), cells, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--search", choices=SEARCHED, help="compare settings on subjects 1-7")
    searched = parser.parse_args().search
    watch = load_watch()
    recordings, exercises, subjects = watch["X"], watch["y"], watch["subject"]
    train = subjects <= LAST_TRAINING_SUBJECT

    print(f"{'tokenizer':16} {'patch':>5} {'codes':>5} {'by channel':>14} {'pooled':>14}")
    if searched:
        search(searched, list(compress(recordings, train)), exercises[train], subjects[train])
        return
    for name in CHOSEN:
        score(name, recordings, exercises, train)


if __name__ == "__main__":
    main()
