"""Generated tokens a second: rewardcli beside its peers, on the same weights, prefixes and K.

It needs the `bench` extra, and llama.cpp's `llama-batched-bench` in $LLAMA_CPP_BIN, .llama.cpp/bin
or the PATH. Each peer gets rows sorted by K, and the best of several settings.
"""

import argparse
import json
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from operator import itemgetter
from pathlib import Path
from unittest.mock import patch

import sampler_peers as peers
import torch
import transformers
from common import REWARDCLI, ROOT, run, target
from helpers import sample_blocks, write_bins
from llama_cpp import program
from sampler_peers import MODELS, THREADS, WORKLOADS, Workload, timed

from rewardcli.generation import batch
from rewardcli.generation.draw import Sampling
from rewardcli.models.decoders.compiled import linear, operations
from rewardcli.models.loading import open_model
from rewardcli.models.runtime import Runtime, using_threads

# CTranslate2's (rows in a batch, batches at once), and those of them that a usual run tries.
LAYOUTS = [(10, THREADS), (20, THREADS), (20, 1), (40, 1)]
USUAL_LAYOUTS = {
    "float32": {"A": [1, 2], "B": [1, 3], "C": [1]},
    "int8": {"A": [0], "B": [1], "C": [1]},
}
RUNS = 2  # of ours, since one takes only seconds and the first must fault its memory in
FLASH, PLAIN = ("--flash-attn", "on"), ("--flash-attn", "off")
ROUNDINGS = [(None, None), ("int16", "float16")]
HALF, EXACT = "our sampler alone", "our sampler alone, in float32"
PREPARE, CEILING = "`rewardcli prepare`", "the float32 ceiling"
OLD = "release 0.2.0, through `prepare`"


def in_fresh_process(function, *args):
    """The peers leave thread pools behind, which a user's process does not have."""
    with (
        patch.dict(os.environ, {"GOMP_SPINCOUNT": "5000"}),  # as the command sets it
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        return pool.submit(function, *args).result()


def bare_sampler(work, kernel, roundings):
    """For each (products, KV cache) in turn: tokens a second, and the seconds by part."""
    model, sampling, spent = (
        open_model(work.model_folder),
        Sampling(vocab_size=work.vocab),
        Counter(),
    )

    def clocked(name, function):
        def call(*args):
            started = time.perf_counter()
            result = function(*args)
            spent[name] += time.perf_counter() - started
            return result

        return call

    attention_kernel, results = operations.attention_kernel, []
    with (
        patch.object(linear.Linear, "__call__", clocked("matrix products", linear.Linear.__call__)),
        patch.object(
            operations, "attention_kernel", lambda *a: clocked("attention", attention_kernel(*a))
        ),
        patch.object(batch, "draw", clocked("drawing tokens", batch.draw)),
    ):
        for products, cache in roundings:
            cpu = torch.device("cpu")
            runtime = Runtime(device=cpu, kernel=kernel, products=products, kv_cache=cache)
            decoder = model.decoder(runtime)
            assert decoder.kernel == kernel, decoder.notes
            sample_blocks(decoder, work.blocks[:1, :4], work.keys[:1], sampling, 1)  # compiles
            runs, job = [], (decoder, work.blocks, work.keys, sampling, len(work.keys))
            for _ in range(RUNS):
                spent.clear()
                whole = timed(sample_blocks, *job)
                runs.append((work.tokens / whole, {**spent, "the rest": whole - spent.total()}))
            results.append(max(runs, key=itemgetter(0)))
    return results


def through_prepare(work, source=ROOT):
    """Tokens a second, and the products that it chose. It needs one more block, to validate."""
    with tempfile.TemporaryDirectory() as scratch:
        data = write_bins(Path(scratch, "data"), work.blocks, work.spare_block)
        words = ["--model", work.model_folder, "--data", data, "--tokenization", "ids"]
        words += ["--block-size", work.size, "--device", "cpu", "--output-dir", f"{scratch}/out"]
        env = {"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1"}
        report = json.loads(run(*REWARDCLI, "prepare", *words, "--json", **env).stdout)
    return report["generated_tokens"] / report["sampling_seconds"], report.get("products")


def matmul_rate():
    """FLOPs a second: the best of torch's product and ours on one thread, times the threads.

    Timing one thread by its own CPU time is steady, whatever other threads and processes do.
    """
    x, weight, out = torch.randn(384, 768), torch.randn(3072, 768), linear.aligned(384, 3072)
    ours = linear.Linear(weight.numpy(), None)
    ways = [
        lambda: torch.mm(x, weight.T, out=torch.from_numpy(out)),
        lambda: ours(x.numpy(), out),
    ]
    with using_threads(1):
        operations.share_threads()
        seconds = min(timed(way, clock=time.thread_time) for _ in range(20) for way in ways)
    return THREADS * 2 * out.size * 768 / seconds


def flops_per_token(work):
    parts = open_model(work.model_folder).network().spec.parts().values()
    return 2 * sum(part.shape[0] * part.shape[1] for part in parts if part.kind == "linear")


def best(function, work, settings):
    started = time.perf_counter()
    rates = {setting: function(work, *setting) for setting in settings}
    tried = ", ".join(f"{setting} {rate:,.0f}" for setting, rate in rates.items())
    print(f"  {function.__name__} ({time.perf_counter() - started:.0f} s): {tried}", flush=True)
    return max(rates.values())


def measure(work, name, is_full, old):
    """The rate of each program, and the seconds in each part of ours."""
    sizes = [(10, 1), (20, 1), (40, 1)] if is_full else [(40, 0.25)]
    rates = {
        "naive loop: one row, no cache": best(peers.naive_loop, work, [()]),
        "transformers `generate`": best(peers.transformers_generate, work, sizes),
    }
    sizes = [12, 24, 40, 80, 160] if is_full else [24, 80]  # from 32 rows on, it calls BLAS
    settings = [(rows, *flags) for rows in sizes for flags in (FLASH, PLAIN)]
    rates["llama.cpp, decoding only"] = best(peers.llama_cpp_decode, work, settings)
    for precision, usual in USUAL_LAYOUTS.items():
        layouts = LAYOUTS if is_full else [LAYOUTS[i] for i in usual[name]]
        settings = [(precision, *layout) for layout in dict.fromkeys(layouts)]
        rates[f"CTranslate2, {precision}"] = best(peers.ctranslate2_generate, work, settings)
    if is_full:
        rates["rewardcli, `--kernel torch`"] = in_fresh_process(
            bare_sampler, work, "torch", [(None, None)]
        )[0][0]

    exact, half = in_fresh_process(bare_sampler, work, "compiled", ROUNDINGS)
    rates[EXACT], (rates[HALF], seconds) = exact[0], half
    for _ in range(RUNS):  # in turn, so that a change in the machine's speed reaches both
        if old:
            rates[OLD] = max(rates.get(OLD, 0), through_prepare(work, old)[0])
        rate, products = through_prepare(work)
        rates[PREPARE] = max(rates.get(PREPARE, 0), rate)
    print(f"  prepare multiplied in {products}", flush=True)
    return rates, seconds


def show_row(*cells):
    print("| " + " | ".join(cells) + " |")


def show(rates, seconds):
    """Both are by workload, and are printed as the Markdown tables of docs/performance.md."""
    show_row("", *(cell for name in rates for cell in (name, "speed-up")))
    print("|---" * (1 + 2 * len(rates)) + "|")
    for row in next(iter(rates.values())):
        cells = []
        for column in rates.values():
            ratio = column[PREPARE] / column[row]
            shown = f"{ratio:.0%}" if row == CEILING else f"{ratio:.{2 * int(ratio < 10)}f}x"
            cells += [f"{column[row]:,.0f}", "" if row in (HALF, PREPARE) else shown]
        show_row(f"**{row}**" if row == PREPARE else row, *cells)
    print()
    show_row("seconds in", *seconds)
    print("|---" * (1 + len(seconds)) + "|")
    for part in ("matrix products", "attention", "drawing tokens", "the rest"):
        show_row(part, *(f"{column[part]:.2f}" for column in seconds.values()))
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="A|B|C", help="By default, all three.")
    parser.add_argument("--full", action="store_true", help="Try every setting of every peer.")
    parser.add_argument("--tiny", action="store_true", help="Convert the models, and run 10 rows.")
    parser.add_argument("--models", type=Path, default=MODELS, help="Keep the models here.")
    parser.add_argument("--old", type=Path, help="A checkout of release 0.2.0, to time as well.")
    options = parser.parse_args()
    if not program("llama-batched-bench"):
        parser.error("llama-batched-bench was not found. Set LLAMA_CPP_BIN to its folder.")
    transformers.utils.logging.disable_progress_bar()

    rates, seconds, flops, matmul_rates = {}, {}, {}, []
    for name in options.names or WORKLOADS:
        settings, *shape = WORKLOADS[name]
        work = Workload(options.models / name, settings, *((12, 1) if options.tiny else shape))
        print(f"Workload {name}: {work.tokens:,} tokens, {THREADS} threads", flush=True)
        rates[name], seconds[name] = measure(work, name, options.full, options.old)
        flops[name] = flops_per_token(work)
        matmul_rates.append(matmul_rate())
    print(
        "GFLOP/s after each workload:", *(f"{rate / 1e9:.0f}" for rate in matmul_rates), end="\n\n"
    )
    for name, column in rates.items():
        column[CEILING] = max(matmul_rates) / flops[name]
    show(rates, seconds)
    for name, column in rates.items():
        ours = column[PREPARE]
        target(f"{name} over CTranslate2's int8", ours / column["CTranslate2, int8"], least=2)
        if options.old:
            target(f"{name} over release 0.2.0", ours / column[OLD], least=1.4)
        if name == "C":
            target("C's share of the float32 ceiling", ours / column[CEILING], least=0.9)


if __name__ == "__main__":
    main()
