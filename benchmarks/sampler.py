"""Generated tokens a second: rewardcli beside its peers, on the same weights, prefixes and K.

    python benchmarks/sampler.py [A] [B] [--naive-only | --quick]

The peers need the `bench` extra. Each gets rows sorted by K and the best of several settings;
--quick tries only those that have won on two cores.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import transformers
from common import REWARDCLI, run, target
from helpers import naive_sample, sample_blocks, write_bins

from rewardcli.generation import batch as decoding
from rewardcli.generation.draw import Sampling
from rewardcli.generation.plan import SplitPlan, crossovers
from rewardcli.models.decoders.compiled import linear
from rewardcli.models.decoders.compiled.linear import Linear, aligned
from rewardcli.models.loading import open_model
from rewardcli.models.runtime import Runtime

WORKLOADS = {
    "A": {"layers": 6, "heads": 6, "width": 384, "vocab": 65, "size": 256, "blocks": 16},
    "B": {"layers": 6, "heads": 12, "width": 768, "vocab": 50257, "size": 128, "blocks": 8},
}
BEST_LAYOUTS = {
    ("A", "float32"): [1, 2],
    ("A", "int8"): [0],
    ("B", "float32"): [1, 3],
    ("B", "int8"): [1],
}
THREADS = torch.get_num_threads()


def timed(function, *args):
    started = time.perf_counter()
    function(*args)
    return time.perf_counter() - started


class Workload:
    """The train split is the workload. Val is the one block that `prepare` cannot do without."""

    def __init__(self, folder, layers, heads, width, vocab, size, blocks):
        self.folder, self.vocab, self.size = folder, vocab, size
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            n_layer=layers,
            n_head=heads,
            n_embd=width,
            vocab_size=vocab,
            bos_token_id=None,
            eos_token_id=None,
        )
        self.model = transformers.GPT2LMHeadModel(config).eval()
        self.model.save_pretrained(folder / "model")
        self.flops = 2 * (12 * layers * width**2 + vocab * width)

        ids = np.random.default_rng(0).integers(0, vocab, (blocks + 1, size))
        write_bins(folder / "data", ids[:-1], ids[-1])
        plan = SplitPlan(
            split="train", tokens=blocks * size, block_size=size, per_block=10, seed=42
        )
        self.blocks, self.keys = ids[:-1], plan.keys(0, blocks)
        crossover = crossovers(self.keys, size)
        self.prefixes = sorted(
            (ids[i // 10, :k].tolist() for i, k in enumerate(crossover)), key=len
        )
        self.tokens = int((size - crossover).sum())

    def batches(self, rows):
        return [self.prefixes[i : i + rows] for i in range(0, len(self.prefixes), rows)]

    def rewardcli(self):
        words = [
            *REWARDCLI,
            "prepare",
            "--model",
            self.folder / "model",
            "--data",
            self.folder / "data",
        ]
        words += ["--tokenization", "ids", "--block-size", self.size, "--device", "cpu", "--json"]
        with tempfile.TemporaryDirectory() as output:
            report = json.loads(run(*words, "--output-dir", output).stdout)
        return report["generated_tokens"] / report["sampling_seconds"]

    def naive(self):
        """Three rows, at the sixths of K; all of them would take a quarter of an hour."""
        gpt = open_model(self.folder / "model").network()
        count, sampling = len(self.prefixes), Sampling(vocab_size=self.vocab)
        rows = [self.prefixes[count * i // 6] for i in (1, 3, 5)]
        numbers = np.random.default_rng(0).random(self.size)

        def network(ids):  # like nanoGPT, it runs the output layer on the last position only
            return gpt.head(gpt.features(ids)[:, -1:])

        seconds = sum(
            timed(
                naive_sample,
                network,
                row + [0] * (self.size - len(row)),
                len(row),
                numbers,
                sampling,
            )
            for row in rows
        )
        return sum(self.size - len(row) for row in rows) / seconds

    def transformers(self, rows):
        def generate(batch):
            longest = len(batch[-1])
            ids = torch.tensor([[0] * (longest - len(row)) + row for row in batch])
            mask = torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in batch])
            options = {"do_sample": True, "top_k": 0, "max_new_tokens": self.size - len(batch[0])}
            self.model.generate(ids, attention_mask=mask, pad_token_id=0, **options)

        return self.tokens / sum(timed(generate, batch) for batch in self.batches(rows))

    def ctranslate2(self, precision, rows, workers):
        import ctranslate2
        from ctranslate2.converters.transformers import GPT2Loader

        folder = self.folder / "ct2"
        if not folder.exists():
            spec = GPT2Loader().get_model_spec(self.model)
            spec.register_vocabulary([str(i) for i in range(self.vocab)])
            spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "0"
            spec.validate()
            spec.optimize()
            folder.mkdir()
            spec.save(str(folder))
        generator = ctranslate2.Generator(
            str(folder),
            compute_type=precision,
            inter_threads=workers,
            intra_threads=THREADS // workers,
        )

        def stopper(batch):
            """Ends each row at N, so that it writes no more tokens than we do."""
            left = [self.size - len(row) for row in batch]

            def is_done(step):
                left[step.batch_id] -= 1
                return left[step.batch_id] == 0

            return is_done

        started = time.perf_counter()
        pending = [
            generator.generate_batch(
                [[str(i) for i in row] for row in batch],
                max_length=self.size - len(batch[0]),
                sampling_topk=0,
                end_token=[],
                include_prompt_in_result=False,  # so that it runs the common length in one pass
                callback=stopper(batch),
                asynchronous=True,
            )
            for batch in self.batches(rows)
        ]
        lengths = [len(row.result().sequences_ids[0]) for batch in pending for row in batch]
        seconds = time.perf_counter() - started
        assert sum(lengths) == self.tokens, (sum(lengths), self.tokens)
        return self.tokens / seconds


def in_fresh_process(work, kernel):
    """The peers leave thread pools behind, which a user's process does not have."""
    facts = {name: getattr(work, name) for name in ("folder", "vocab", "blocks", "keys", "tokens")}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(our_sampler, SimpleNamespace(**facts), kernel).result()


def our_sampler(work, kernel):
    """Tokens a second on exactly the peers' rows, and the seconds in each part."""
    spent = Counter()

    def clocked(name, function):
        def call(*args):
            started = time.perf_counter()
            result = function(*args)
            spent[name] += time.perf_counter() - started
            return result

        return call

    runtime = Runtime(device=torch.device("cpu"), kernel=kernel)
    decoder = open_model(work.folder / "model").decoder(runtime)
    sampling = Sampling(vocab_size=work.vocab)
    sample_blocks(decoder, work.blocks[:1, :4], work.keys[:1], sampling, 1)  # compiles
    if kernel == "compiled":
        decoder._ops._attention = clocked("attention", decoder._ops._attention)
    with (
        patch.object(linear, "_multiply", clocked("matrix products", linear._multiply)),
        patch.object(decoding, "draw", clocked("drawing", decoding.draw)),
    ):
        whole = timed(sample_blocks, decoder, work.blocks, work.keys, sampling, len(work.keys))
    spent["the rest"] = whole - spent.total()
    return work.tokens / whole, ", ".join(f"{name} {s:.2f} s" for name, s in spent.most_common())


def matmul_rate():
    """FLOPs a second: the best of torch's, NumPy's and our own, on a large product."""
    x, weight, out = torch.randn(1536, 768), torch.randn(3072, 768), aligned(1536, 3072)
    ours = Linear(weight.numpy(), None)
    ways = [
        lambda: torch.mm(x, weight.T, out=torch.from_numpy(out)),
        lambda: np.matmul(x.numpy(), weight.numpy().T, out=out),
        lambda: ours(x.numpy(), out),
    ]
    return 2 * out.size * 768 / min(timed(way) for way in ways for _ in range(15))


def best(name, function, settings):
    rates = {setting: function(*setting) for setting in settings}
    print(f"  {name}: " + ", ".join(f"{s} {r:,.0f}" for s, r in rates.items()), flush=True)
    return max(rates.values())


def measure(work, name, flags):
    rates = {"naive loop": work.naive()}
    if "--naive-only" not in flags:
        is_quick = "--quick" in flags
        sizes = [(40,)] if is_quick else [(10,), (20,), (40,)]
        rates["transformers generate"] = best("(rows,)", work.transformers, sizes)
        layouts = [(10, THREADS), (20, THREADS), (20, 1), (40, 1)]
        for precision in ("float32", "int8"):
            tried = [layouts[i] for i in BEST_LAYOUTS[name, precision]] if is_quick else layouts
            settings = [(precision, *layout) for layout in tried]
            rates[f"CTranslate2 {precision}"] = best(
                "(type, rows, workers)", work.ctranslate2, settings
            )
    rates["rewardcli, plain torch"] = in_fresh_process(work, "torch")[0]
    rates["rewardcli"], profile = max(in_fresh_process(work, "compiled") for _ in range(2))
    print(f"  profile: {profile}")
    rates["rewardcli prepare"] = work.rewardcli()
    rates["ceiling"] = matmul_rate() / work.flops
    return rates


def main(flags):
    transformers.utils.logging.disable_progress_bar()
    for name in [word for word in flags if word in WORKLOADS] or WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            work = Workload(Path(scratch), **WORKLOADS[name])
            print(f"Workload {name}: {work.tokens:,} tokens, {THREADS} threads", flush=True)
            rates = measure(work, name, flags)
        ratios = {peer: rates["rewardcli"] / rate for peer, rate in rates.items()}
        for peer, rate in rates.items():
            print(
                f"  {peer:24} {rate:8,.0f} tokens/s   rewardcli is {ratios[peer]:6.2f} times that"
            )
        targets = {"naive loop": 40, "ceiling": 0.75, "CTranslate2 int8": 1}
        targets["CTranslate2 float32"] = {"A": 3.5, "B": 2.3}[name]
        for peer in filter(ratios.get, targets):
            target(f"{name} over {peer}", ratios[peer], least=targets[peer])


if __name__ == "__main__":
    main(sys.argv[1:])
