"""The leader's part: folds finished units into the staged splits, and publishes the dataset."""

import threading
from collections import deque
from concurrent.futures import Future
from pathlib import Path

from rewardcli.corpus.layout import TextCorpus
from rewardcli.dataset.manifest import CorpusRecord, FileRecord, Manifest
from rewardcli.dataset.work import Unit, Work
from rewardcli.dataset.writer import SplitWriter, publish_dataset
from rewardcli.files import sha256
from rewardcli.services.prepare.job import Job


class Assembly:
    def __init__(self, job: Job, work: Work) -> None:
        self._job, self._work = job, work
        per_block, vocab_size = job.config.samples_per_chunk, job.detection.info.vocab_size
        self._writers = {
            split: SplitWriter(work.path, split, job.block_size, vocab_size, per_block)
            for split in job.plans
        }
        self._unfolded: deque[Unit] = deque()
        for split, writer in self._writers.items():
            units = deque(unit for unit in work.units() if unit.split == split)
            staged, trusted = writer.samples, 0
            # A unit's own file goes only once its rows are on disk, so while that file is there,
            # the staged rows may be torn.
            while units and units[0].stop * per_block <= staged and not work.is_saved(units[0]):
                trusted = units.popleft().stop * per_block
            writer.truncate(trusted)
            self._unfolded += units
        self._sources = _hash_in_background(job.corpus.files)

    def missing(self) -> list[Unit]:
        return [unit for unit in self._unfolded if not self._work.is_saved(unit)]

    def fold(self) -> bool:
        """Take in the units that are next and ready. True once all are in."""
        job = self._job
        while self._unfolded and self._work.is_saved(unit := self._unfolded[0]):
            plan, span = job.plans[unit.split], (unit.start, unit.stop)
            y = plan.labels(*span)
            natural = job.blocks(unit.split, *span)
            self._writers[unit.split].append(self._work.load(unit), y, natural, plan.offsets(*span))
            self._work.unit_path(unit).unlink()
            self._unfolded.popleft()
        return not self._unfolded

    def publish(self) -> None:
        job, config, record = self._job, self._job.config, self._work.record
        is_text = isinstance(job.corpus, TextCorpus)
        flags = ("encoding", "text_field", "allow_special") if is_text else ("dtype",)
        corpus = CorpusRecord(
            mode="text" if is_text else "binary",
            sources=self._sources.result(),
            tokens={split: plan.tokens for split, plan in job.plans.items()},
            ids_sha256=record.identity.ids_sha256,
            train_split=None if job.corpus.val else config.train_split,
            reading={name: getattr(config, name) for name in flags},
        )
        manifest = Manifest(
            tokenization=job.detection.info,
            splits={split: writer.record() for split, writer in self._writers.items()},
            model=record.identity.model,
            corpus=corpus,
            settings=record.identity.settings,
            run=record.run,
        )
        publish_dataset(Path(config.output_dir), manifest)


def _hash_in_background(paths: tuple[Path, ...]) -> Future[list[FileRecord]]:
    result: Future[list[FileRecord]] = Future()

    def run() -> None:
        try:
            records = [
                FileRecord(path=str(p), bytes=p.stat().st_size, sha256=sha256(p)) for p in paths
            ]
            result.set_result(records)
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # a daemon, so Ctrl-C does not wait for it
    return result
