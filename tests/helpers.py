"""What tests, fixtures and benchmarks share: references to compare with, and makers of inputs."""

import pickle
import socket
import struct
from pathlib import Path

import numpy as np


def old_loader(folder, split):
    """(x, y, metadata), read by the rules of the old script's loader."""
    metadata = {}
    for line in (Path(folder) / f"{split}_metadata.txt").read_text().splitlines():
        key, value = (part.strip() for part in line.split(":", 1))
        if key in ("num_samples", "block_size", "vocab_size"):
            value = int(value)
        elif key.endswith("_shape"):
            rows, columns = value.strip("()").split(",")
            value = int(rows), int(columns)
        metadata[key] = value
    x = np.fromfile(Path(folder) / f"{split}_x.bin", np.uint16).reshape(metadata["x_shape"])
    y = np.fromfile(Path(folder) / f"{split}_y.bin", np.float32).reshape(metadata["y_shape"])
    return x, y, metadata


def bins(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).glob("*.bin"))}


def snapshot(folder):
    """Every path under `folder` with its content, to show that nothing changed."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def gpu_marks():
    """The marks of a test for each kind of GPU. It skips where there is none."""
    import pytest
    import torch

    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return {
        name: [pytest.mark.gpu, pytest.mark.skipif(not is_there, reason=f"no {name} device")]
        for name, is_there in found.items()
    }


def write_meta(path, alphabet):
    itos = dict(enumerate(alphabet))
    meta = {"vocab_size": len(itos), "itos": itos, "stoi": {c: i for i, c in itos.items()}}
    Path(path).write_bytes(pickle.dumps(meta, protocol=4))


def write_bins(folder, train, val, dtype="<u2"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, ids in (("train.bin", train), ("val.bin", val)):
        np.asarray(ids).astype(dtype).tofile(Path(folder) / name)
    return Path(folder)


def write_llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    header = struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0")
    Path(path).write_bytes(header + np.asarray(ids).astype(dtype).tobytes())


def write_megatron(path, documents, dtype="<u2", code=8):
    lengths = np.array([len(document) for document in documents], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    edges = np.arange(len(documents) + 1, dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(edges))
    index = header + lengths.tobytes() + offsets.tobytes() + edges.tobytes()
    Path(path).with_suffix(".idx").write_bytes(index)
    np.concatenate(documents).astype(dtype).tofile(path)


def write_datatrove(path, documents, tokenizer="gpt2", width=2):
    ends = np.cumsum([len(document) for document in documents]).astype("<u8")
    np.concatenate(documents).astype(f"<u{width}").tofile(path)
    ends.tofile(f"{path}.index")
    Path(f"{path}.metadata").write_text(f"{tokenizer}|{width}\n{ends[-1]}\n{ends[-1]} T")


def random_gpt(rows=65, context=16, layers=2, heads=2, width=16, spread=0.3, seed=0, **spec):
    import torch

    from rewardcli.models.transformer import HEAD, Transformer, TransformerSpec

    spec = {"hidden": 4 * width} | spec
    spec = TransformerSpec(
        layers=layers, heads=heads, width=width, vocab_size=rows, context=context, **spec
    )
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: torch.randn(shape, generator=generator) * spread
        + ("ln_" in name and "weight" in name)
        for name, shape in spec.shapes().items()
        if name != HEAD
    }
    return Transformer(spec, weights | {HEAD: weights["wte.weight"]})


def checkpoint_of(gpt, prefix="", dataset=None):
    """As nanoGPT's train.py saves it."""
    spec = gpt.spec
    arguments = {"n_layer": spec.layers, "n_head": spec.heads, "n_embd": spec.width}
    arguments |= {"block_size": spec.context, "bias": spec.bias, "vocab_size": spec.vocab_size}
    if spec.hidden != 4 * spec.width:
        arguments["n_hidden"] = spec.hidden
    if spec.rotary_base:
        arguments |= {"use_rotary_embeddings": True, "rotary_base": spec.rotary_base}
    state = {
        prefix + ("" if name.startswith("lm_head") else "transformer.") + name: tensor
        for name, tensor in gpt.weights.items()
    }
    return {"model": state, "model_args": arguments, "config": {"dataset": dataset}}


def save_checkpoint(path, dataset=None, **spec):
    import torch

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save(checkpoint_of(random_gpt(**spec), dataset=dataset), path)
    return Path(path)


def naive_probabilities(logits, sampling):
    """One row, in float64, sharing no code with the sampler."""
    logits = np.asarray(logits, np.float64)[: sampling.vocab_size]
    if sampling.temperature == 0:
        return np.eye(1, len(logits), logits.argmax())[0]
    probs = np.exp((logits - logits.max()) / sampling.temperature)
    ranking = np.argsort(-probs)
    probs[ranking[sampling.top_k or len(probs) :]] = 0
    probs /= probs.sum()
    if sampling.top_p:
        before = np.cumsum(probs[ranking]) - probs[ranking]
        probs[ranking[before >= sampling.top_p]] = 0
    return probs / probs.sum()


def naive_sample(network, block, crossover, numbers, sampling):
    """The old script's way: one row, no cache, the whole prefix again for every token."""
    import torch

    row = [int(token) for token in block[:crossover]]
    with torch.inference_mode():
        for position in range(crossover, len(block)):
            probs = naive_probabilities(network(torch.tensor([row]))[0, -1], sampling)
            row.append(int(np.searchsorted(np.cumsum(probs), numbers[position], side="right")))
    return row


def sample_blocks(decoder, blocks, keys, sampling, most_rows, on_tokens=lambda count: None):
    """[samples, N], as `prepare` draws them."""
    from rewardcli.generation.generator import Generator
    from rewardcli.generation.plan import requests_for, samples_of

    requests = requests_for(blocks, keys)
    written = Generator(decoder).generate(requests, sampling, on_tokens, most_rows=most_rows)
    return samples_of(blocks, written)


def naive_continuation(network, request, sampling):
    """What `Generator.generate` should return for one request."""
    from rewardcli.generation.request import uniforms

    known = len(request.prompt)
    row = [*request.prompt, *[0] * request.limit]
    numbers = uniforms(np.array([request.key], np.uint64), np.arange(len(row)))[:, 0]
    new = naive_sample(network, row, known, numbers, sampling)[known:]
    return new[: next((i + 1 for i, token in enumerate(new) if token in request.stops), None)]


def cropping_continuation(network, context, request, sampling):
    """The same in the manner of nanoGPT's sample.py: the model is shown only the last `context`."""
    return naive_continuation(lambda ids: network(ids[:, -context:]), request, sampling)


def ragged_requests(count, vocab_size, context, stops=(), seed=0):
    """Prompts of any length, cut from three texts, with any limit that fits the context."""
    from rewardcli.generation.request import Request

    rng = np.random.default_rng(seed)
    texts = rng.integers(0, vocab_size, (3, context))
    return [
        Request(
            texts[rng.integers(3), :length].tolist(),
            int(rng.integers(context - length + 1)),
            key=i,
            stops=stops[: rng.integers(len(stops) + 1)],
        )
        for i, length in enumerate(rng.integers(1, context, count))
    ]
