"""`# rewardcli: ignore[KIND]` comments."""

import re
import tokenize
from collections.abc import Iterable

from rewardcli.audit.review import KINDS
from rewardcli.audit.rules import Fault
from rewardcli.audit.source import Module

_IGNORE = re.compile(r"#\s*rewardcli:\s*ignore\b\s*(?:\[([^\]]*)\])?", re.IGNORECASE)


class Comments:
    def __init__(self, modules: Iterable[Module]) -> None:
        self.warnings: list[str] = []
        self._silenced: dict[tuple[Module, int], set[str]] = {}
        for module in modules:
            if _IGNORE.search(module.text):
                self._read(module)

    def _read(self, module: Module) -> None:
        # Without indents, about which `tokenize` is stricter than the parser.
        lines = (f"{line.lstrip()}\n" for line in module.lines)
        for token in tokenize.generate_tokens(lines.__next__):
            if token.type == tokenize.COMMENT and (match := _IGNORE.search(token.string)):
                line, listed = token.start[0], match[1]
                kinds = set(KINDS if listed is None else re.findall(r"[^\s,]+", listed.lower()))
                self._silenced[module, line] = kinds
                self.warnings += [
                    f"{module.file}:{line} ignores {kind!r}, which is none of {', '.join(KINDS)}."
                    for kind in sorted(kinds - KINDS.keys())
                ]

    def silence(self, fault: Fault) -> bool:
        """Whether a comment names the fault's kind on any line of its source or its sink."""
        return any(
            fault.kind in self._silenced.get((site.module, line), ())
            for site in (fault.source, fault.sink)
            for line in site.lines
        )
