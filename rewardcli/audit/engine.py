"""Runs every function that could matter on abstract values, until nothing new is learnt.

Each relevant function is a *root*: it runs once on arguments about which nothing is known. A call
runs its callee again on the caller's values, so a helper that serves two callers never mixes them
up. What a root leaves in `self` or in a global is kept, and the readers of it run again.
"""

import ast
import builtins
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from rewardcli.audit import calls, names
from rewardcli.audit.frame import Frame, Variables, identified
from rewardcli.audit.project import TOO_DEEP, Project
from rewardcli.audit.rules import Rules
from rewardcli.audit.schedule import MAX_RUNS, Root, Schedule
from rewardcli.audit.source import Class, Function, Module, find_method
from rewardcli.audit.statements import Walker
from rewardcli.audit.values import NOTHING, Call, Target, Value, join
from rewardcli.progress import Progress

# What one root may cost.
_MAX_CALL_DEPTH = 12
_MAX_STATEMENTS = 300_000
_MAX_ATTRIBUTES = 200
# A call that brings no text can still carry ids or show which tokenizer is which. A function is run
# for such calls until they add up to this many lines: often if it is short, never if it is long.
_SPARE_LINES = 200

_BUILTINS = frozenset(dir(builtins))


class Outcome(NamedTuple):
    result: Value
    changed: Variables  # the arguments that were changed in place


class Engine:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.rules = Rules()
        self.carriers: set[str] = set()  # the names of functions that return text
        self._schedule = Schedule(project)
        self._deferred: list[tuple[Function, Variables]] = []  # calls that were too far down
        self._deferrals: Counter[Function] = Counter()
        self._spare_lines: Counter[Function] = Counter()
        # What is known of functions, classes and modules.
        self._outcomes: dict[Function, dict[object, Outcome]] = defaultdict(dict)  # by arguments
        self._results: dict[Function, Value] = defaultdict(Value)  # for any arguments
        self._instances: dict[Class, Value] = {}
        self._attributes: dict[Class, Value] = {}
        self._definitions: dict[tuple[Module, str], Value] = {}
        self._top_levels: dict[Module, Frame] = {}
        self._globals: dict[tuple[Module, str], Value] = {}
        # The root that is running.
        self._root: Root | None = None
        self._stack: list[Function] = []
        self._runs: Counter[Function] = Counter()
        self._statements = 0

    def trace(self, progress: Progress) -> None:
        queue, done = self._schedule.queue, 0
        while queue or self._deferred:
            self._stack, self._runs, self._statements = [], Counter(), 0
            self._root = next(iter(queue), None)
            function, arguments = (self._root[0], {}) if self._root else self._deferred.pop()
            try:
                if self._root:
                    self._run_root(*self._root)
                else:
                    self.run(function, arguments, called=True)
            except RecursionError:
                self.project.skipped[(self._stack or [function])[-1].module.file] = TOO_DEEP
            done += 1
            progress("Tracing", done, done + len(queue), "functions")

    def _run_root(self, function: Function, cls: Class | None) -> None:
        schedule = self._schedule
        if not schedule.start((function, cls)):
            return
        if isinstance(function.node, ast.Module):
            self._top_level(function.module, again=function in schedule.woken)
            return
        parameters = [*function.parameters.posonlyargs, *function.parameters.args]
        arguments, texts = {}, self.rules.texts_made
        if cls and parameters and not function.decorators & {"staticmethod", "classmethod"}:
            fresh = function.name == "__init__"
            arguments[parameters[0].arg] = self.blank(cls) if fresh else self.instance(cls)
        result, changed = self.run(function, arguments)
        self.rules.used([result, *changed.values()])
        # A subclass may do more with text that the method stores, or hands to another method.
        if cls and any(self._keep_attributes(cls, changed[n]) for n in arguments if n in changed):
            schedule.add_heirs(function, cls, None)
        elif cls and self.rules.texts_made > texts:
            schedule.add_heirs(function, cls, function.words | {f.name for f in self._runs})
        carried = join(result, *(v for name, v in changed.items() if name not in arguments))
        if carried.adds_to(self._results[function]):
            self._results[function] = join(self._results[function], carried)
            by_class = cls and function.name in ("__call__", "forward")
            name = cls.node.name if cls and by_class else function.name
            if carried.has_text:
                self.carriers.add(name)
            self._wake(schedule.callers(function, name, cls, carried.has_text))

    def _keep_attributes(self, cls: Class, instance: Value) -> bool:
        """Remember what a method left in `self`. Returns whether any of it is new text."""
        kept = self.instance(cls)
        if len(kept.fields) > _MAX_ATTRIBUTES:
            return False
        news = Value(fields={k: v for k, v in instance.fields.items() if v.adds_to(kept.get(k))})
        if news.held:
            self._attributes[cls] = join(self._attributes.get(cls, news), news)
            for name in news.fields:
                self._wake(self._schedule.methods_with(str(name), cls))
        return news.has_text

    def _wake(self, roots: list[Root]) -> None:
        for function in self._schedule.wake(roots):
            self._outcomes.pop(function, None)

    def is_worth_running(self, function: Function, receiver: Value, inputs: list[Value]) -> bool:
        """Whether to run a callee on the caller's values, rather than take its `summary`."""
        self._schedule.calls.add((self._root, function))
        if any(value.has_text for value in inputs):
            return True
        if function.relevant or function in self._schedule.woken or any(v.matters for v in inputs):
            self._spare_lines[function] += function.length
            if self._spare_lines[function] <= _SPARE_LINES:
                return True
        # A method's own run as a root has covered the instance that any root starts from.
        owner = function.owner
        usual = self.instance(owner) if owner and self.scope(owner) in receiver.refs else NOTHING
        attributes = receiver.fields.items() if receiver.held - usual.held else ()
        if any(part.has_text and key in function.words for key, part in attributes):
            return True
        if (
            (function, owner) in self._schedule.queue
            and function not in self._stack
            and len(self._stack) < _MAX_CALL_DEPTH
        ):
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
            or self._runs[function] > MAX_RUNS
            or function.module.file in self.project.skipped
        ):
            return Outcome(NOTHING, {})
        if len(self._stack) >= _MAX_CALL_DEPTH:  # go on later, on an empty stack
            self._deferrals[function] += 1
            if self._deferrals[function] <= MAX_RUNS and any(
                v.has_text for v in arguments.values()
            ):
                self._deferred.append((function, arguments))
            self._schedule.woken.add(function)
            return self.summary(function, list(arguments.values()))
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
        spec = frame.function.parameters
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
            if constructor:
                own = [parameter.arg for parameter in constructor.parameters.args[:1]]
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
        is_builtin = name in _BUILTINS and f"\n{name} =" not in home.text
        if imported := home.symbols.imports.get(name, name if is_builtin else ""):
            value = identified(Value(refs=frozenset([imported])), name, home.file, home)
            return self._definitions.setdefault(place, value)
        value = NOTHING
        if home.relevant or home.symbols.top in self._schedule.woken:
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
            self._wake(self._schedule.functions_with(name))
