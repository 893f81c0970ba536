"""Validating, encoding and loading a corpus.

    python benchmarks/corpus.py path/to/tiny_shakespeare/input.txt

Needs 4 GB of scratch space. Files are read from the page cache, which is the hard case for us.
"""

import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np
import tiktoken
from common import REWARDCLI, fastest, make_checkpoint, run, target
from tiktoken_ext.openai_public import r50k_pat_str

from rewardcli import DataLoader, TokenizationManager, build_tokenizer

BARE_MAX = """
import sys, numpy as np
largest = 0
with open(sys.argv[1], "rb") as file:
    while len(chunk := np.fromfile(file, "<u2", 1 << 20)):
        largest = max(largest, chunk.max())
"""

# Everything that `prepare` does before it samples, timed after the imports.
LOAD = """
import sys, time
from rewardcli.services.prepare.config import RewardDataConfig
from rewardcli.services.prepare.job import plan_job
from rewardcli.progress import silent
import rewardcli.models.formats.nanogpt
started = time.perf_counter()
model, data, mode = sys.argv[1:]
plan_job(RewardDataConfig(model, data_path=data, input_mode=mode), silent).identity(silent)
print(time.perf_counter() - started)
"""


def repeat(path, data, size):
    with path.open("wb") as file:
        for _ in range(round(size / len(data))):
            file.write(data)
    return path


def validation(scratch, text):
    ids = build_tokenizer("bpe").encode(text).astype("<u2").tobytes()
    path = repeat(scratch / "train.bin", ids, 2e9)
    bare, ours = (
        fastest(3, sys.executable, "-c", BARE_MAX, path),
        fastest(3, *REWARDCLI, "validate-bins", path),
    )
    print(f"2 GB: validate-bins {ours.seconds:.2f} s, bare max {bare.seconds:.2f} s")
    target("validate-bins over a bare max, as whole commands", ours.seconds / bare.seconds, most=2)
    small = repeat(scratch / "small.bin", ids, len(ids))
    bare_start = fastest(3, sys.executable, "-c", BARE_MAX, small).seconds
    our_start = fastest(3, *REWARDCLI, "validate-bins", small).seconds
    print(f"600 kB: validate-bins {our_start:.2f} s, bare max {bare_start:.2f} s")
    ratio = (ours.seconds - our_start) / (bare.seconds - bare_start)
    target("the same, less each one's time on 600 kB", ratio, most=2)
    target("its resident MB", ours.megabytes, most=300)
    path.unlink()


def memory_and_loading(scratch, text):
    for method, rows in (("char", 65), ("bpe", 50304)):
        peaks = {}
        for size in (500, 50):
            source = repeat(scratch / "input.txt", text.encode(), size * 1e6)
            flags = ["--tokenization", method, "--output-dir", scratch, "--overwrite"]
            result = run(*REWARDCLI, "tokenize", source, *flags)
            peaks[size] = result.megabytes
            print(
                f"tokenize {method}, {size} MB: {result.seconds:.1f} s, {result.megabytes:.0f} MB"
            )
        target(f"{method} peak memory, 500 MB over 50 MB", peaks[500] / peaks[50], most=1.2)

        make_checkpoint(scratch / "ckpt.pt", rows=rows, width=8)
        for mode in ("text", "binary"):
            result = run(sys.executable, "-c", LOAD, scratch / "ckpt.pt", scratch, mode)
            cost = f"{float(result.stdout):.2f} s, {result.megabytes:.0f} MB"
            print(f"prepare loads 50 MB, {method}, {mode}: {cost}")


def encoding(scratch, text):
    def seconds(function):
        return min(timeit.repeat(function, number=1, repeat=3))

    source = repeat(scratch / "input.txt", text.encode(), 20e6)
    whole = source.read_text()
    char, bpe = build_tokenizer("char", vocabulary=sorted(set(text))), build_tokenizer("bpe")
    stoi = char.nanogpt_meta()["stoi"]
    loop = seconds(lambda: np.array([stoi[c] for c in whole], np.uint16))
    target("char over nanoGPT's loop", loop / seconds(lambda: char.encode(whole)), least=10)

    ranks = {token: i for i, token in enumerate(bpe.tokens())}
    stock = tiktoken.Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={}
    )
    one_call = seconds(lambda: stock.encode_ordinary(whole))
    loader = DataLoader(TokenizationManager(source))
    streamed = seconds(lambda: loader.load_from_text(source))
    print(f"20 MB of BPE: one call {one_call:.2f} s, ours from file to file {streamed:.2f} s")
    target("BPE over one encode_ordinary call", one_call / streamed, least=1.6)


if __name__ == "__main__":
    corpus = Path(sys.argv[1]).read_text()
    for part in (validation, memory_and_loading, encoding):  # the one that holds much text last
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder), corpus)
