"""Runs every function that could matter on abstract values, until nothing new is learnt.

Each relevant function is a *root*: it runs once on arguments about which nothing is known. A call
runs its callee again on the caller's values, so a helper that serves two callers never mixes them
up. What a root leaves in `self` or in a global is kept, and the readers of it run again.
"""

import ast
import builtins
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from rewardcli.audit import calls, names
from rewardcli.audit.frame import Frame, Variables, identified
from rewardcli.audit.project import TOO_DEEP, Project
from rewardcli.audit.rules import Rules
from rewardcli.audit.source import Class, Function, Module, find_method
from rewardcli.audit.statements import Walker
from rewardcli.audit.values import NOTHING, Call, Target, Value, join
from rewardcli.progress import Progress

# What one root may cost. These keep vast class families and generated code from running away.
_MAX_CALL_DEPTH = 12
_MAX_RUNS_OF_A_FUNCTION = 24
_MAX_STATEMENTS = 300_000
_MAX_ATTRIBUTES = 200
# A call that brings no text or ids can still show which tokenizer is which. A function is run for
# such calls until they add up to this many lines: often if it is short, never if it is long.
_SPARE_LINES = 200

_BUILTINS = frozenset(dir(builtins))

Root = tuple[Function, Class | None]  # a method runs once for each class that it matters to


class Outcome(NamedTuple):
    result: Value
    changed: Variables  # the arguments that were changed in place


class Engine:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.rules = Rules()
        self.carriers: set[str] = set()  # the names of functions that return text or ids
        self._queue: OrderedDict[Root, None] = OrderedDict()
        self._finished: set[Root] = set()
        self._results: dict[Function, Value] = defaultdict(Value)
        self._woken: set[Function] = set()  # not relevant themselves, but they call what is
        self._outcomes: dict[Function, dict[object, Outcome]] = defaultdict(dict)
        self._spare_lines: Counter[Function] = Counter()
        self._calls: set[tuple[Root | None, Function]] = set()
        self._root: Root | None = None
        self._root_runs: Counter[Function] = Counter()
        self._wakes: Counter[str] = Counter()
        self._definitions: dict[tuple[Module, str], Value] = {}
        self._instances: dict[Class, Value] = {}
        self._attributes: dict[Class, Value] = {}
        self._top_levels: dict[Module, Frame] = {}
        self._globals: dict[tuple[Module, str], Value] = {}
        self._stack: list[Function] = []
        self._runs: Counter[Function] = Counter()
        self._statements = 0

    def trace(self, progress: Progress) -> None:
        for module in self.project.modules:
            if module.relevant:
                for function in (module.symbols.top, *module.symbols.functions):
                    if function.relevant:
                        self._queue[function, function.owner] = None
        done = 0
        while self._queue:
            root = self._root = next(iter(self._queue))
            self._stack, self._runs, self._statements = [], Counter(), 0
            try:
                self._run_root(*root)
            except RecursionError:
                self.project.skipped[(self._stack or root[:1])[-1].module.file] = TOO_DEEP
            done += 1
            progress("Tracing", done, done + len(self._queue), "functions")

    def _run_root(self, function: Function, cls: Class | None) -> None:
        self._queue.pop((function, cls), None)
        self._finished.add((function, cls))
        self._root_runs[function] += 1
        if self._root_runs[function] > _MAX_RUNS_OF_A_FUNCTION:
            return
        if isinstance(function.node, ast.Module):
            self._top_level(function.module, again=function in self._woken)
            return
        parameters = [*function.node.args.posonlyargs, *function.node.args.args]
        arguments, texts = {}, self.rules.texts_made
        if cls and parameters and not function.decorators & {"staticmethod", "classmethod"}:
            fresh = function.name == "__init__"
            arguments[parameters[0].arg] = self.blank(cls) if fresh else self.instance(cls)
        result, changed = self.run(function, arguments)
        self.rules.used([result, *changed.values()])
        if cls:
            stored = [self._keep_attributes(cls, changed[n]) for n in arguments if n in changed]
            if self.rules.texts_made > texts or any(stored):
                self._queue_heirs(function, cls, any(stored))
        carried = join(result, *(v for name, v in changed.items() if name not in arguments))
        if carried.adds_to(self._results[function]):
            self._results[function] = join(self._results[function], carried)
            self._wake_callers(function, cls)

    def _keep_attributes(self, cls: Class, instance: Value) -> bool:
        """Remember what a method left in `self`. Returns whether any of it is new text."""
        kept = self.instance(cls)
        news = Value(fields={k: v for k, v in instance.fields.items() if v.adds_to(kept.get(k))})
        if len(kept.fields) > _MAX_ATTRIBUTES:
            return False
        if news.held:
            self._attributes[cls] = join(self._attributes.get(cls, news), news)
            for name in news.fields:
                self._wake(self._methods_mentioning(str(name), cls))
        return news.has_text

    def _queue_heirs(self, method: Function, cls: Class, stores_text: bool) -> None:
        """Run a method that handles text for each subclass that could do more with that text."""
        called = {function.name for function in self._runs}
        for heir in self.project.subclasses(cls):
            line = self.project.lineage(heir)
            if find_method(line, method.name) is method and (method, heir) not in self._finished:
                own = (
                    name for c in line if c not in self.project.lineage(cls) for name in c.methods
                )
                hooks = (name for name in own if name != "__init__")
                if stores_text or any(name in called or name in method.words for name in hooks):
                    self._queue[method, heir] = None

    def _wake_callers(self, callee: Function, cls: Class | None) -> None:
        name = cls.node.name if cls and callee.name in ("__call__", "forward") else callee.name
        gives_text, is_news = self._results[callee].has_text, callee in self._woken
        if gives_text:
            self.carriers.add(name)
        self._wakes[name] += 1
        if self._wakes[name] > _MAX_RUNS_OF_A_FUNCTION:
            return
        self._wake(
            root
            for root in (*self._methods_mentioning(name, cls), *self._mentioning(name))
            if root not in self._finished
            or (
                root[0] is not callee
                and (is_news or (gives_text and (root, callee) not in self._calls))
            )
        )

    def _mentioning(self, word: str) -> list[Root]:
        return [(function, function.owner) for function in self.project.mentioning(word)]

    def _methods_mentioning(self, word: str, cls: Class | None) -> list[Root]:
        line = self.project.lineage(cls) if cls else []
        methods = {name: method for c in reversed(line) for name, method in c.methods.items()}
        methods.pop("__init__", None)  # it runs before every other
        return [(method, cls) for method in methods.values() if word in method.words]

    def _wake(self, roots: Iterable[Root]) -> None:
        for function, cls in roots:
            if (function, cls) in self._finished or not function.relevant:
                self._woken.add(function)
                self._outcomes.pop(function, None)
            self._queue[function, cls] = None

    def is_worth_running(self, function: Function, receiver: Value, inputs: list[Value]) -> bool:
        """Whether to run a callee on the caller's values, rather than take its `summary`."""
        self._calls.add((self._root, function))
        if any(value.has_text for value in inputs):
            return True
        if function.relevant or function in self._woken or any(v.matters for v in inputs):
            self._spare_lines[function] += function.length
            if self._spare_lines[function] <= _SPARE_LINES:
                return True
        # A method's own run as a root has covered the instance that any root starts from.
        owner = function.owner
        usual = self.instance(owner) if owner and self.scope(owner) in receiver.refs else NOTHING
        attributes = receiver.fields.items() if receiver.held - usual.held else ()
        if any(part.has_text and key in function.words for key, part in attributes):
            return True
        if (function, owner) in self._queue and function not in self._stack:
            self._run_root(function, owner)
        if usual is not NOTHING and not any(value.tokenizer for value in inputs):
            return False
        # Which tokenizer decoded a text depends on the caller.
        return any(fact.action == "decode" for fact in self._results[function].held)

    def summary(self, function: Function, inputs: list[Value]) -> Outcome:
        """What a function returns for any caller."""
        self.rules.used(inputs)
        return Outcome(self._results[function], {})

    def call(self, frame: Frame, call: Call) -> Value:
        return calls.follow(frame, call)

    def spend(self) -> None:
        self._statements += 1
        if self._statements > _MAX_STATEMENTS:
            raise RecursionError

    def run(
        self,
        function: Function,
        arguments: Variables,
        outer: Frame | None = None,
        called: bool = False,
    ) -> Outcome:
        """Run a function. `called`: a parameter without an argument takes its default."""
        key, known = (called, *arguments.items()), self._outcomes[function]
        if not outer and key in known:
            return known[key]
        self._runs[function] += 1
        if (
            function in self._stack
            or len(self._stack) >= _MAX_CALL_DEPTH
            or self._runs[function] > _MAX_RUNS_OF_A_FUNCTION
            or function.module.file in self.project.skipped
        ):
            return Outcome(NOTHING, {})
        frame = Frame(self, function, outer)
        self._bind_parameters(frame, arguments, called)
        self._walk(frame)
        changed = {
            name: frame.variables[name]
            for name, value in frame.arguments.items()
            if frame.variables[name] is not value and frame.variables[name] != value
        }
        outcome = Outcome(join(*frame.returned), changed)
        if not outer:  # a closure also depends on the variables around it
            known[key] = outcome
        return outcome

    def _walk(self, frame: Frame) -> None:
        self._stack.append(frame.function)  # an overflow leaves the culprit on top
        Walker(frame).run()
        for nested in list(frame.nested.values()):
            if nested.relevant and not self._runs[nested]:  # a callback for someone else
                self.rules.used([self.run(nested, {}, frame).result])
        self._stack.pop()

    def _bind_parameters(self, frame: Frame, arguments: Variables, called: bool) -> None:
        assert not isinstance(frame.function.node, ast.Module)
        spec = frame.function.node.args
        positional = [*spec.posonlyargs, *spec.args]
        defaults = dict(zip(positional[::-1], spec.defaults[::-1], strict=False))
        defaults.update((p, d) for p, d in zip(spec.kwonlyargs, spec.kw_defaults, strict=True) if d)
        for parameter in filter(None, (*positional, *spec.kwonlyargs, spec.vararg, spec.kwarg)):
            default = defaults.get(parameter) if called else None
            missing = Value(const=default.value) if isinstance(default, ast.Constant) else NOTHING
            value = arguments.get(parameter.arg, missing)
            frame.bind(parameter.arg, self.typed(value, parameter.annotation, frame.module))
        frame.arguments = dict(frame.variables)

    def typed(self, value: Value, annotation: ast.expr | None, module: Module) -> Value:
        """A value with what its annotation adds."""
        if annotation is None or value.matters:
            return value
        line = module.lines[annotation.lineno - 1]
        if names.is_tokenizer_class(line) and names.is_tokenizer_type(annotation):
            return replace(value, tokenizer=True)
        cls = self.project.class_named(module, annotation)
        return replace(value, cls=cls) if cls else value

    def scope(self, definition: Function | Class) -> str:
        """A prefix for the names of unknown objects."""
        if isinstance(definition, Function):
            return f"{definition.module.file}:{definition.name}"
        return f"{definition.module.file}:{definition.node.name}"

    def blank(self, cls: Class, ref: str = "") -> Value:
        line = self.project.lineage(cls)
        titles = (names.last_name(base) for ancestor in line for base in ancestor.node.bases)
        tokenizer = any(map(names.is_tokenizer_class, [cls.node.name, *titles]))
        return Value(refs=frozenset([ref or self.scope(cls)]), cls=cls, tokenizer=tokenizer)

    def instance(self, cls: Class) -> Value:
        """Any instance of a class: as its constructor leaves it, plus what its methods store."""
        if cls not in self._instances:
            blank = self._instances[cls] = self.blank(cls)
            constructor = find_method(self.project.lineage(cls), "__init__")
            if constructor and not isinstance(constructor.node, ast.Module):
                own = [parameter.arg for parameter in constructor.node.args.args[:1]]
                changed = self.run(constructor, dict.fromkeys(own, blank)).changed
                self._instances[cls] = changed.get(own[0], blank) if own else blank
        instance = self._instances[cls]
        return join(instance, self._attributes.get(cls, instance))

    def _top_level(self, module: Module, again: bool = False) -> Frame:
        if again or module not in self._top_levels:
            frame = self._top_levels[module] = Frame(self, module.symbols.top)
            self._walk(frame)
        return self._top_levels[module]

    def read_global(self, module: Module, name: str) -> Value:
        if known := self._definitions.get((module, name)):
            return known
        place = module, name
        home, name = self.project.home(module, name)
        if definition := self.project.definition(home, name):
            return self._definitions.setdefault(place, Value(targets=(Target(definition),)))
        if imported := home.symbols.imports.get(name, name if name in _BUILTINS else ""):
            value = identified(Value(refs=frozenset([imported])), name, home.file, home)
            return self._definitions.setdefault(place, value)
        value = NOTHING
        if home.relevant or home.symbols.top in self._woken:
            value = self._top_level(home).variables.get(name, NOTHING)
        value = join(value, self._globals.get((home, name), value))
        return identified(value, name, home.file, home)

    def read_member(self, module: Module, name: str) -> Value:
        """`module.name`, which may be a submodule."""
        submodule = self.project.module(f"{module.name.removesuffix('.__init__')}.{name}", module)
        if submodule and name not in module.symbols.imports:
            return Value(targets=(Target(submodule),))
        return self.read_global(module, name)

    def write_global(self, module: Module, name: str, value: Value) -> None:
        place = self.project.home(module, name)
        kept = self._globals.get(place, NOTHING)
        if value.adds_to(kept):
            self._globals[place] = join(kept, value)
            self._wake(self._mentioning(name))
