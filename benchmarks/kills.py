"""Kill `prepare` 100 times, resume it, and compare every byte with an uninterrupted run.

    python benchmarks/kills.py

Half of the kills land just before a seeded change to the disk, and half at a seeded instant.
Every second run replaces an older dataset.
"""

import random
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from common import ROOT, target

# isort: split
import killing
from helpers import bins

from rewardcli import RewardDataConfig, prepare

KILLS = 100


def main(scratch):
    checkout, folder = ROOT / "fixtures/nanogpt", scratch / "result"
    config = RewardDataConfig(
        checkout / "out-shakespeare-char/ckpt.pt",
        data_path=checkout / "data/shakespeare_char",
        output_dir=folder,
        max_blocks=8,
        samples_per_chunk=2,
        memory="1MB",
        threads=1,
        overwrite=True,
    )
    prepare(replace(config, output_dir=scratch / "old", seed=1))
    killing.run(replace(config, output_dir=scratch / "warm-up"))
    started = time.perf_counter()
    steps = killing.run(config)
    seconds, whole = time.perf_counter() - started, bins(folder)

    generator, kept, equal = random.Random(0), [], 0
    while len(kept) < KILLS:
        shutil.rmtree(folder)
        if len(kept) % 2:
            shutil.copytree(scratch / "old", folder)
        if len(kept) % 4 < 2:
            killing.run(config, generator.randint(1, steps))
        else:
            process, _ = killing.start(config)
            time.sleep(generator.uniform(0, seconds))
            process.kill()
            process.join()
            if process.exitcode == 0:  # too late to count as a kill
                continue
        kept.append(prepare(config).resumed_samples)
        equal += bins(folder) == whole
    print(f"Samples kept, of 32: { ({n: kept.count(n) for n in sorted(set(kept))}) }")
    target("resumed datasets equal to an uninterrupted one", equal, least=KILLS)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
