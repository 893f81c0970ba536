"""What the first records of a file show: its container, its fields, and which holds text."""

from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rewardcli.corpus.records.reader import WORD, Container, read_records
from rewardcli.corpus.records.record import Record, TextOptions

_RECORDS_READ = 20


@dataclass(frozen=True)
class Outline:
    container: Container
    first: tuple[Record, ...]
    """The first few records that could be read. Plain text has none."""
    has_text_field: bool
    warnings: tuple[str, ...]

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(key for record in self.first for key in record.fields))

    @property
    def wordiest_field(self) -> str | None:
        """The field whose values have the most words, as a suggestion for --text-field."""
        words: Counter[str] = Counter()
        for record in self.first:
            for key, value in record.fields.items():
                if isinstance(value, str):
                    words[key] += len(WORD.findall(value[:10_000]))
        return next((key for key, count in words.most_common(1) if count), None)


def outline_of(path: Path, options: TextOptions) -> Outline:
    with read_records(path, options) as records:
        is_plain = records.container is Container.TEXT
        read = [] if is_plain else list(islice(records, _RECORDS_READ))
    first = tuple(record for record in read if isinstance(record, Record))
    if read and not first:
        raise next(record.error for record in read if not isinstance(record, Record))
    has_text_field = not first or first[0].key(options.text_field) is not None
    return Outline(records.container, first, has_text_field, tuple(records.warnings))
