"""Progress on stderr: a live bar in a terminal, sparse plain lines anywhere else."""

from time import monotonic
from typing import TYPE_CHECKING, Self

from rewardcli.cli.render.output import Output, plain
from rewardcli.units import duration, size

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.3  # A task that ends sooner than this is never drawn.
_FIRST_LINE_SECONDS = 5.0
_SETTLING_SECONDS = 10.0  # A rate measured during the first prefill would be far too low.
_LONGEST_LINE_GAP = 300.0


class Bar:
    """A `Progress` callback, to be used in a `with` block."""

    def __init__(self, out: Output) -> None:
        self._console = out.stderr
        self._live: Progress | None = None
        self._task: str | None = None
        self._started = self._next_line = 0.0
        self._done_at_start = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.clear()

    def clear(self) -> None:
        """Remove the bar, so that something else can be printed."""
        if self._live:
            self._live.stop()
        self._live = self._task = None

    def __call__(self, task: str, done: int, total: int, unit: str = "", /) -> None:
        now = monotonic()
        if task != self._task:
            self.clear()
            self._task, self._started, self._done_at_start = task, now, done
            self._next_line = _FIRST_LINE_SECONDS
        if not total:  # The length of this step is unknown.
            if self._console.is_interactive:
                self._draw(task, 0, None, "")
            return
        elapsed = now - self._started
        if elapsed < (_QUIET_SECONDS if self._console.is_interactive else self._next_line):
            return
        rate = (done - self._done_at_start) / elapsed
        parts = [f"{done / total:4.0%}"]
        if rate > 0 and (rate * elapsed >= total / 100 or elapsed >= _SETTLING_SECONDS):
            speed = f"{size(rate)}/s" if unit == "bytes" else f"{rate:,.{int(rate < 10)}f} {unit}/s"
            parts += [speed] * bool(unit) + [f"{duration((total - done) / rate)} left"]
        status = "  ".join(parts)
        if self._console.is_interactive:
            self._draw(task, done, total, status)
        else:
            self._console.print(plain(f"{task}: {status}"), soft_wrap=True)
            self._next_line = elapsed + min(elapsed, _LONGEST_LINE_GAP)

    def _draw(self, task: str, done: int, total: int | None, status: str) -> None:
        if self._live is None:
            from rich.progress import BarColumn, Progress, TextColumn

            self._live = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(bar_width=None),
                TextColumn("{task.fields[status]}", markup=False),
                console=self._console,
                transient=True,
                expand=True,
                refresh_per_second=5,
                redirect_stdout=False,
            )
            self._live.add_task(plain(task).plain, status=status)
            self._live.start()
        self._live.update(self._live.task_ids[0], completed=done, total=total, status=status)
