"""The workloads of sampler.py, and the other programs that run them. Rates are tokens a second."""

import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import transformers
from common import run
from helpers import naive_probabilities
from llama_cpp import program, write_gguf

from rewardcli.generation.draw import Sampling
from rewardcli.generation.plan import SplitPlan, crossovers
from rewardcli.models.loading import open_model

PER_BLOCK = 10
THREADS = torch.get_num_threads()
MODELS = Path(tempfile.gettempdir(), "rewardcli-sampler-benchmark")
GPT2 = {"model_type": "gpt2", "n_layer": 6}
# The model's settings, N, and the number of blocks.
WORKLOADS = {
    "A": (GPT2 | {"n_head": 6, "n_embd": 384, "vocab_size": 65}, 256, 16),
    "B": (GPT2 | {"n_head": 12, "n_embd": 768, "vocab_size": 50257}, 128, 8),
    "C": ("HuggingFaceTB/SmolLM2-135M-Instruct", 128, 8),
}


def timed(function, *args, clock=time.perf_counter):
    started = clock()
    function(*args)
    return clock() - started


@dataclass
class Workload:
    """A model and blocks of random ids. The model's files are kept in `folder`."""

    folder: Path
    source: dict | str
    """The settings of a model with random weights, or a name on the hub."""
    size: int
    count: int

    def __post_init__(self):
        config = json.loads((self.model_folder / "config.json").read_text())
        self.vocab, self.kind = config["vocab_size"], config["model_type"]
        ids = np.random.default_rng(0).integers(0, self.vocab, (self.count + 1, self.size))
        self.blocks, self.spare_block = ids[:-1], ids[-1]
        plan = SplitPlan(
            split="train",
            tokens=self.blocks.size,
            block_size=self.size,
            per_block=PER_BLOCK,
            seed=42,
        )
        self.keys = plan.keys(0, self.count)
        starts = crossovers(self.keys, self.size)
        self.prefixes = sorted(
            (ids[i // PER_BLOCK, :k].tolist() for i, k in enumerate(starts)), key=len
        )
        self.tokens = int((self.size - starts).sum())
        # For each generated token, the number of tokens before it.
        self.contexts = np.concatenate([np.arange(k, self.size) for k in starts])

    def kept(self, name, write):
        """The path of a file or folder, which `write(path)` makes on the first run."""
        path, partial = self.folder / name, self.folder / "partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            write(partial / name)
            (partial / name).rename(path)
        return path

    @cached_property
    def model_folder(self):
        def write(path):
            torch.manual_seed(0)
            models = transformers.AutoModelForCausalLM
            if isinstance(self.source, str):
                model = models.from_pretrained(self.source, dtype=torch.float32)
            else:
                model = models.from_config(transformers.AutoConfig.for_model(**self.source))
            for config in (model.config, model.generation_config):  # so that every row runs to N
                config.bos_token_id = config.eos_token_id = None
            model.save_pretrained(path)

        return self.kept("model", write)

    def model(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.model_folder).eval()

    def batches(self, rows):
        return [self.prefixes[i : i + rows] for i in range(0, len(self.prefixes), rows)]


@torch.inference_mode()
def naive_loop(work):
    """One row and no cache, as in nanoGPT. It is timed on 16 tokens of typical context lengths."""
    network, sampling = open_model(work.model_folder).network(), Sampling(vocab_size=work.vocab)

    def token(length):
        features = network.features(torch.from_numpy(work.blocks[:1, :length]))
        naive_probabilities(network.head(features[0, -1]), sampling)

    token(1)
    lengths = np.quantile(work.contexts, (np.arange(16) + 0.5) / 16).astype(int)
    return len(lengths) / sum(timed(token, length) for length in lengths)


def transformers_generate(work, rows, share, device="cpu", dtype=torch.float32):
    """It runs that share of each batch's steps. The later ones count at the same, faster pace."""
    model = work.model().to(device, dtype)

    def seconds(batch):
        longest, steps = len(batch[-1]), work.size - len(batch[0])
        ids = torch.tensor([[0] * (longest - len(row)) + row for row in batch])
        mask = torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in batch])
        ids, mask = ids.to(device), mask.to(device)
        times = [time.perf_counter()]

        def note_time(so_far, *_, **__):
            so_far[0, -1].item()  # waits for the device
            times.append(time.perf_counter())
            return torch.zeros(len(batch), dtype=torch.bool, device=device)

        options = {"do_sample": True, "top_k": 0, "max_new_tokens": max(2, int(share * steps))}
        model.generate(
            ids, attention_mask=mask, pad_token_id=0, stopping_criteria=[note_time], **options
        )
        prefill, *later = np.diff(times)
        return prefill + np.mean(later) * (steps - 1)

    return work.tokens / sum(map(seconds, work.batches(rows)))


def ctranslate2_generate(work, precision, rows, workers):
    import ctranslate2

    def convert(path):
        from ctranslate2.converters.transformers import GPT2Loader, LlamaLoader

        loader = {"gpt2": GPT2Loader, "llama": LlamaLoader}[work.kind]
        spec = loader().get_model_spec(work.model())
        spec.register_vocabulary([str(i) for i in range(work.vocab)])
        spec.config.bos_token = spec.config.eos_token = spec.config.unk_token = "0"
        spec.validate()
        spec.optimize()
        path.mkdir()
        spec.save(str(path))

    generator = ctranslate2.Generator(
        str(work.kept("ctranslate2", convert)),
        compute_type=precision,
        inter_threads=workers,
        intra_threads=THREADS // workers,
    )

    def stopper(batch):
        """Ends each row at N, so that it writes no more tokens than we do."""
        left = [work.size - len(row) for row in batch]

        def is_done(step):
            left[step.batch_id] -= 1
            return left[step.batch_id] == 0

        return is_done

    started = time.perf_counter()
    pending = [
        generator.generate_batch(
            [[str(i) for i in row] for row in batch],
            max_length=work.size - len(batch[0]),
            sampling_topk=0,
            end_token=[],
            include_prompt_in_result=False,  # so that it runs the common length in one pass
            callback=stopper(batch),
            asynchronous=True,
        )
        for batch in work.batches(rows)
    ]
    lengths = [len(row.result().sequences_ids[0]) for batch in pending for row in batch]
    seconds = time.perf_counter() - started
    assert sum(lengths) == work.tokens, (sum(lengths), work.tokens)
    return work.tokens / seconds


def llama_cpp_decode(work, rows, *flags, steps=8):
    """Decoding only, by llama.cpp's own benchmark, of a full batch at the mean context length.

    It reads no prompts and draws no tokens in that time, which is in its favour.
    """
    gguf = work.kept("model.gguf", lambda path: write_gguf(work.model_folder, path))
    prompt, rows = int(work.contexts.mean()) - steps // 2, min(rows, len(work.prefixes))
    words = [program("llama-batched-bench"), "--model", gguf, "--threads", THREADS, *flags]
    words += ["-npp", prompt, "-pps", "-ntg", steps, "-npl", rows, "--ctx-size", rows * work.size]
    lines = run(*words, "--output-format", "jsonl").stdout.splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))["speed_tg"]
