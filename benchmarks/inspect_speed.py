"""Time and memory of `inspect`: python benchmarks/inspect_speed.py DATASET

DATASET is what `rewardcli prepare` writes with its defaults for Tiny Shakespeare's characters:
174,270 samples. Targets: at most 5 times as long as `import torch`, and under 500 MB resident at
ten times the size. Exits with 1 if one is missed. Linux only, for the unit of `ru_maxrss`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

REPEATS, SCALE = 5, 10
MOST_IMPORTS, MOST_MEGABYTES = 5, 500


def measure(*arguments):
    """Seconds and peak resident megabytes of one Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def enlarge(source, folder):
    """The same rows, SCALE times over. Returns the source's sample count."""
    from rewardcli.dataset import staging
    from rewardcli.dataset.reader import open_dataset
    from rewardcli.dataset.writer import SplitWriter, publish_dataset

    dataset, work, records = open_dataset(source), folder / staging.WORK, {}
    work.mkdir()
    for name, split in dataset.splits.items():
        size, vocab_size = split.block_size, dataset.tokenization.vocab_size
        writer = SplitWriter(work, name, size, vocab_size, split.per_block)
        x, y, natural, offsets = (table.map() for table in split.tables)
        for copy in range(SCALE):
            writer.append(x, y, natural, offsets + copy * (int(offsets[-1, 0]) + size))
        records[name] = writer.record()
    publish_dataset(folder, dataset.manifest.model_copy(update={"splits": records}))
    return sum(split.samples for split in dataset.splits.values())


def main(source):
    with tempfile.TemporaryDirectory() as large:
        # In another process, since a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            samples = pool.submit(enlarge, source, Path(large)).result()
        jobs = {
            "import torch": ("-c", "import torch"),
            f"inspect, {samples:,} samples": ("-m", "rewardcli", "inspect", source),
            f"inspect, {samples * SCALE:,} samples": ("-m", "rewardcli", "inspect", large),
        }
        rounds = [[measure(*job) for job in jobs.values()] for _ in range(REPEATS)]
    seconds = [statistics.median(t for t, _ in runs) for runs in zip(*rounds, strict=True)]
    megabytes = [max(m for _, m in runs) for runs in zip(*rounds, strict=True)]
    for name, time_taken, memory in zip(jobs, seconds, megabytes, strict=True):
        print(f"{name:28} {time_taken:5.2f} s {memory:5.0f} MB")
    ratio = seconds[1] / seconds[0]
    print(f"inspect takes {ratio:.2f} times as long as import torch (target: {MOST_IMPORTS})")
    return int(ratio > MOST_IMPORTS or megabytes[2] >= MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
