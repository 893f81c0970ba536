"""Which functions are still to be run as roots, and which must run again after a discovery."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from rewardcli.audit import gaps
from rewardcli.audit.project import Project
from rewardcli.audit.source import Class, Function, find_method

Root = tuple[Function, Class | None]  # a method runs once for each class that it matters to


class Schedule:
    def __init__(self, project: Project) -> None:
        self._project = project
        self.queue: OrderedDict[Root, None] = OrderedDict()
        self.woken: set[Function] = set()  # may now give more than their callers saw
        self.calls: set[tuple[Root | None, Function]] = set()  # who has been through whom
        self._finished: set[Root] = set()
        self._runs: Counter[Function] = Counter()
        for module in project.modules:
            if module.relevant:
                functions = (module.symbols.top, *module.symbols.functions)
                self.queue.update({(f, f.owner): None for f in functions if f.relevant})

    def start(self, root: Root) -> bool:
        """Take a root off the queue. Returns whether it may still run."""
        self.queue.pop(root, None)
        self._finished.add(root)
        self._runs[root[0]] += 1
        return self._runs[root[0]] <= gaps.ROOT_RUNS

    def add_heirs(self, method: Function, cls: Class, hooks: set[str] | None) -> None:
        """Queue a method for each subclass that defines one of `hooks` (`None`: for all)."""
        inherited = self._project.lineage(cls)
        for heir in self._project.subclasses(cls):
            line = self._project.lineage(heir)
            own = {name for c in line if c not in inherited for name in c.methods} - {"__init__"}
            is_new = (method, heir) not in self._finished
            if (
                is_new
                and find_method(line, method.name) is method
                and (hooks is None or own & hooks)
            ):
                self.queue[method, heir] = None

    def callers(self, callee: Function, name: str, cls: Class | None, of_text: bool) -> list[Root]:
        """The roots that have yet to see what `callee`, called by `name`, returns."""

        def missed(root: Root) -> bool:
            if root not in self._finished:
                return True
            unseen = callee in self.woken or (of_text and (root, callee) not in self.calls)
            return unseen and root[0] is not callee

        return list(filter(missed, [*self.methods_with(name, cls), *self.functions_with(name)]))

    def functions_with(self, word: str) -> list[Root]:
        return [(function, function.owner) for function in self._project.mentioning(word)]

    def methods_with(self, word: str, cls: Class | None) -> list[Root]:
        line = self._project.lineage(cls) if cls else []
        methods = {name: method for c in reversed(line) for name, method in c.methods.items()}
        methods.pop("__init__", None)  # it runs before every other
        return [(method, cls) for method in methods.values() if word in method.words]

    def wake(self, roots: Iterable[Root]) -> list[Function]:
        """Queue roots. Returns the functions whose earlier runs no longer hold."""
        stale = []
        for function, cls in roots:
            if (function, cls) in self._finished or not function.relevant:
                stale.append(function)
            self.queue[function, cls] = None
        self.woken.update(stale)
        return stale
