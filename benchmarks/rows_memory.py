"""Peak memory of `prepare --per-document`, from 10 thousand to 1 million documents.

    python benchmarks/rows_memory.py

The model is tiny and the rows are capped, so what is measured is reading and indexing the corpus.
"""

import json
import random
import tempfile
from pathlib import Path

from common import REWARDCLI, make_checkpoint, run, target

WORDS = ["the", "a", "river", "town", "old", "bright", "walks", "keeps", "under", "morning"]


def write_documents(path, count):
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            text = " ".join([f"Note {number}:", *rng.choices(WORDS, k=rng.randint(5, 40))])
            print(json.dumps({"text": text}), file=file)


def main(scratch):
    model = make_checkpoint(scratch / "ckpt.pt", rows=50304, context=64, width=8)
    peaks = {}
    for count in (10_000, 100_000, 1_000_000):
        write_documents(data := scratch / "documents.jsonl", count)
        flags = ["--per-document", "--max-blocks", 20, "--samples-per-chunk", 2]
        paths = ["--model", model, "--data", data, "--output-dir", scratch / str(count)]
        peaks[count] = run(*REWARDCLI, "prepare", *paths, *flags).megabytes
        size = data.stat().st_size / 1e6
        print(f"{count:>9,} documents ({size:.0f} MB of JSONL): {peaks[count]:.0f} MB", flush=True)
    target("peak memory, 1 million over 10 thousand", peaks[1_000_000] / peaks[10_000], most=1.1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
