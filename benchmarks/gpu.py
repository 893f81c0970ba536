"""Generated tokens a second on a GPU: rewardcli beside transformers, on sampler.py's workloads.

Both run the same weights, prefixes and K in bfloat16. transformers gets the best of three batch
sizes. `--device cpu --tiny` tries the script where there is no GPU.
"""

import argparse

import common  # noqa: F401  (it puts the tests' helpers on the path)
import torch
from helpers import sample_blocks
from sampler_peers import MODELS, WORKLOADS, Workload, timed, transformers_generate

from rewardcli.generation.draw import Sampling
from rewardcli.models.loading import open_model
from rewardcli.models.runtime import Runtime

MORE_BLOCKS = 16  # times as many as on the CPU, to fill the device


def ours(work, device):
    decoder = open_model(work.model_folder).decoder(Runtime(device=device, precision="bfloat16"))
    job = decoder, work.blocks, work.keys, Sampling(vocab_size=work.vocab), len(work.keys)
    return work.tokens / min(timed(sample_blocks, *job) for _ in range(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    gpu = torch.accelerator.current_accelerator(check_available=True)
    parser.add_argument("--device", type=torch.device, default=gpu, required=gpu is None)
    parser.add_argument("--tiny", action="store_true", help="Run 10 short rows.")
    options = parser.parse_args()
    print("| | rewardcli | transformers | rewardcli is |\n|---|---|---|---|")
    for name, (source, size, blocks) in WORKLOADS.items():
        shape = (6, 1) if options.tiny else (size, MORE_BLOCKS * blocks)
        work = Workload(MODELS / name, source, *shape)
        rate = ours(work, options.device)
        theirs = max(
            transformers_generate(
                work, len(work.keys) // batches, 1, options.device, torch.bfloat16
            )
            for batches in (8, 4, 2)
        )
        print(f"| {name} | {rate:,.0f} | {theirs:,.0f} | {rate / theirs:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
