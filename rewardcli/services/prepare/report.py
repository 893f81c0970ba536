"""What `prepare` tells its caller, before and after it samples."""

from dataclasses import dataclass, replace
from pathlib import Path

from rewardcli.corpus.layout import TextCorpus
from rewardcli.dataset.manifest import Manifest, RunRecord
from rewardcli.models.runtime import Runtime
from rewardcli.services.prepare import ranks
from rewardcli.services.prepare.assembly import Assembly
from rewardcli.services.prepare.engine import AnyEngine
from rewardcli.services.prepare.job import Job
from rewardcli.services.prepare.repeat import Repetition


@dataclass(frozen=True, kw_only=True)
class Report:
    """`on_plan` receives the plan alone. The report that `prepare` returns adds the outcome."""

    output_dir: Path
    model: str
    model_summary: str
    corpus_summary: str
    sources: tuple[Path, ...]
    """The corpus's files."""
    mode: str
    tokenization: str
    vocab_size: int
    evidence: tuple[str, ...]
    """The reasons for choosing that tokenizer."""
    rows: str
    """What a row is: "blocks", "documents", "answers" or "chat"."""
    chat_template: str | None
    """The file that the chat template came from."""
    left_out: dict[str, int]
    """How many documents or answers gave no row, by the reason."""
    longer_than_a_row: int
    """How many documents take several rows, or how many answers are cut at the block size."""
    block_size: int
    corpus_tokens: dict[str, int]
    blocks: dict[str, int]
    """The natural rows that are used, of any kind."""
    available_blocks: dict[str, int]
    """How many there are without `max_blocks` and `minutes`."""
    samples: dict[str, int]
    expected_tokens: int
    """About how many tokens the model writes for the whole dataset."""
    most_tokens: int
    """The same, if no sample ends before the block size."""
    bytes: int
    bos_id: int | None
    """The id that the model sees before each sample, if any."""
    device: str
    precision: str
    kernel: str
    servers: tuple[str, ...]
    """With any, the device is "server", the precision "unknown", and the kernel their software."""
    ranks: int
    rank: int
    """Only rank 0 knows the outcome."""
    warnings: tuple[str, ...]
    notes: tuple[str, ...]
    dry_run: bool
    products: str | None = None
    """How the matrix products ran: "int16", or as `precision`. The plan does not know this yet."""
    kv_cache: str | None = None
    """The precision of the KV cache, if it is not `precision`. Nor does the plan know this."""
    up_to_date: bool = False
    resumed_samples: int = 0
    """The samples that an earlier run had already made."""
    generated_tokens: int = 0
    """The tokens that this run sampled."""
    sampling_seconds: float = 0.0
    """The time for prefill, decoding and writing. Loading is not counted."""
    estimated_seconds: float | None = None
    """How long the real run would take. Only a dry run sets it."""
    repeats: Repetition | None = None
    """Only --from sets it."""


def report_of(job: Job, runtime: Runtime, team: ranks.Team) -> Report:
    rows, machine = job.rows, (str(runtime.device), str(runtime.precision), str(runtime.kernel))
    device, precision, kernel = (
        ("server", "unknown", job.server.software) if job.server else machine
    )
    return Report(
        output_dir=Path(job.config.output_dir),
        model=job.model.name,
        model_summary=job.model.summary,
        corpus_summary=str(job.corpus),
        sources=job.corpus.files,
        mode="text" if isinstance(job.corpus, TextCorpus) else "binary",
        tokenization=job.detection.info.method,
        vocab_size=job.detection.info.vocab_size,
        evidence=job.detection.evidence,
        rows=rows.kind if rows else "blocks",
        chat_template=rows.template.origin if rows and rows.template else None,
        left_out=rows.left_out if rows else {},
        longer_than_a_row=rows.too_long if rows else 0,
        block_size=job.block_size,
        corpus_tokens={split: plan.tokens for split, plan in job.plans.items()},
        blocks={split: plan.blocks for split, plan in job.plans.items()},
        available_blocks={split: plan.available for split, plan in job.plans.items()},
        samples=job.samples,
        most_tokens=job.most_tokens,
        expected_tokens=job.expected_tokens,
        bytes=job.dataset_bytes,
        bos_id=job.model.bos,
        device=device,
        precision=precision,
        kernel=kernel,
        servers=tuple(job.config.server),
        ranks=team.size,
        rank=team.rank,
        warnings=job.warnings,
        notes=job.notes,
        dry_run=job.config.dry_run,
        repeats=job.repeats,
    )


def as_loaded(plan: Report, engine: AnyEngine) -> Report:
    """Only once the model has been loaded is it known whether it must take a slower path."""
    return replace(
        plan,
        kernel=engine.kernel,
        products=engine.products,
        kv_cache=engine.kv_cache,
        notes=(*plan.notes, *engine.notes),
    )


def _with_recorded_bos(plan: Report, run: RunRecord | None) -> Report:
    if run is None or run.bos_id == plan.bos_id:
        return plan
    how, flag = ("without", "--bos") if run.bos_id is None else ("with", "--no-bos")
    warning = (
        f"{plan.output_dir} was begun {how} a BOS token before each sample, and stays so. To make "
        f"it again the other way, add {flag} --overwrite."
    )
    return replace(plan, bos_id=run.bos_id, warnings=(*plan.warnings, warning))


def up_to_date(plan: Report, made: Manifest | None, *notes: str) -> Report:
    plan, total = _with_recorded_bos(plan, made.run if made else None), sum(plan.samples.values())
    if made and (run := made.run) and not plan.servers:
        plan = replace(plan, products=run.products or run.precision, kv_cache=run.kv_cache)
    return replace(plan, up_to_date=True, resumed_samples=total, notes=(*plan.notes, *notes))


def with_earlier_work(plan: Report, assembly: Assembly | None) -> Report:
    if assembly is None:
        return plan
    plan = _with_recorded_bos(plan, assembly.work.record.run)
    work, warnings = assembly.work, plan.warnings
    if damaged := sum(map(work.samples, assembly.damaged)):
        warnings += (f"{damaged:,} samples in {work.path} look damaged, and are sampled again.",)
    left = sum(work.samples(unit) - len(work.replies(unit)) for unit in assembly.missing())
    done = sum(plan.samples.values()) - left
    return replace(plan, resumed_samples=done, warnings=warnings)
