"""Runs every function that could matter on abstract values, until nothing new is learnt.

Each relevant function is a *root*: it runs once on arguments about which nothing is known. A call
runs its callee again on the caller's values, so a helper that serves two callers never mixes them
up. What a root leaves in `self` or in a global is kept, and the readers of it run again.
"""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from rewardcli.audit import calls, gaps, names
from rewardcli.audit.facts import Site
from rewardcli.audit.frame import Frame, Globals, Outcome, Variables
from rewardcli.audit.gaps import Cut
from rewardcli.audit.project import TOO_DEEP, Project
from rewardcli.audit.rules import Rules
from rewardcli.audit.schedule import Root, Schedule
from rewardcli.audit.source import Class, Function, Module, find_method
from rewardcli.audit.statements import Walker
from rewardcli.audit.values import NOTHING, Call, Scope, Value, join
from rewardcli.progress import Progress

# A call that brings neither text nor ids can still set up objects that get some later. A function
# runs for such calls until they add up to this many lines; after that, its summary stands in.
_SPARE_LINES = 200


class _OutOfSteps(Exception):
    pass


class Engine:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.rules = Rules()
        self.carriers: set[str] = set()  # the names of functions that return text
        self.schedule = Schedule(project)
        self.globals = Globals(self)
        self._deferred: list[tuple[Function, Variables, Scope | None, bool]] = []
        self._texts_deferred: set[tuple[Function, str, Site]] = set()  # by parameter and source
        self._spare_lines: Counter[Function] = Counter()
        # What is known of functions, classes and modules.
        self._outcomes: dict[Function, dict[object, Outcome]] = defaultdict(dict)  # by arguments
        self._results: dict[Function, Value] = defaultdict(Value)  # for any arguments
        self._instances: dict[Class, Value] = {}
        self._attributes: dict[Class, Value] = {}
        # The root that is running.
        self._root: Root | None = None
        self._stack: list[Function] = []
        self._runs: Counter[Function] = Counter()
        self._statements = 0

    def trace(self, progress: Progress) -> None:
        queue, done = self.schedule.queue, 0
        while queue or self._deferred:
            self._stack, self._runs, self._statements = [], Counter(), 0
            self._root = next(iter(queue), None)
            function = self._root[0] if self._root else self._deferred[-1][0]
            try:
                if self._root:
                    self._run_root(*self._root)
                else:
                    self._run_deferred(*self._deferred.pop())
            except _OutOfSteps:
                self._gap(function, Cut.STATEMENTS)
            except RecursionError:
                self.project.skipped[(self._stack or [function])[-1].module.file] = TOO_DEEP
            done += 1
            progress("Tracing", done, done + len(queue), "functions")

    def _gap(self, function: Function, why: Cut) -> None:
        self.rules.gaps.add((function.module, function.line, why))

    def _run_deferred(
        self, function: Function, arguments: Variables, outer: Scope | None, is_recursive: bool
    ) -> None:
        result, changed = self.run(function, arguments, outer, called=True)
        # A recursion's caller has the result of its base case; any other caller is long gone.
        given = {fact for value in arguments.values() for fact in value.held if fact.is_text}
        written = (
            value.held - arguments.get(name, NOTHING).held for name, value in changed.items()
        )
        if not is_recursive and given & result.held.union(*written):
            self._gap(function, Cut.CALL_DEPTH)

    def _run_root(self, function: Function, cls: Class | None) -> None:
        schedule = self.schedule
        if not schedule.start((function, cls)):
            self._gap(function, Cut.ROOT_RUNS)
            return
        if isinstance(function.node, ast.Module):
            self.globals.run(function.module, again=function in schedule.woken)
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
            self.wake(schedule.callers(function, name, cls, carried.has_text))

    def _keep_attributes(self, cls: Class, instance: Value) -> bool:
        """Remember what a method left in `self`. Returns whether any of it is new text."""
        kept = self.instance(cls)
        news = Value(fields={k: v for k, v in instance.fields.items() if v.adds_to(kept.get(k))})
        if news.held:
            self._attributes[cls] = join(self._attributes.get(cls, news), news)
            for name in news.fields:
                self.wake(self.schedule.methods_with(str(name), cls))
        return news.has_text

    def wake(self, roots: list[Root]) -> None:
        """Queue these roots to run again, and forget what they returned before."""
        for function in self.schedule.wake(roots):
            self._outcomes.pop(function, None)

    def is_worth_running(self, function: Function, receiver: Value, inputs: list[Value]) -> bool:
        """Whether to run a callee on the caller's values, rather than take its `summary`."""
        self.schedule.calls.add((self._root, function))
        if any(value.held for value in inputs):
            return True
        if function.relevant or function in self.schedule.woken or any(v.matters for v in inputs):
            self._spare_lines[function] += function.length
            if self._spare_lines[function] <= _SPARE_LINES:
                return True
        # A method's own run as a root has covered the instance that any root starts from.
        owner = function.owner
        usual = self.instance(owner) if owner and owner.ref in receiver.refs else NOTHING
        attributes = receiver.fields.items() if receiver.held - usual.held else ()
        if any(part.has_text and key in function.words for key, part in attributes):
            return True
        if (
            (function, owner) in self.schedule.queue
            and function not in self._stack
            and len(self._stack) < gaps.CALL_DEPTH
        ):
            self._run_root(function, owner)
        # The caller decides which tokenizer converts, and which callback or object gets the text.
        has_tokenizer = any(value.tokenizer for value in inputs)
        has_callback = any(value.targets for value in inputs)
        if has_callback and function.words & self.carriers:
            return True
        equipped = has_tokenizer or has_callback or any(value.cls for value in inputs)
        if equipped and function.words & names.DECODERS:
            return True
        if usual is not NOTHING and not has_tokenizer:
            return False
        return any(fact.tokenizer for fact in self._results[function].held)

    def summary(self, function: Function, inputs: Iterable[Value]) -> Value:
        """What a function returns for any caller."""
        self.rules.used(inputs)
        return self._results[function]

    def call(self, frame: Frame, call: Call) -> Value:
        """Follow a call, and return its result."""
        return calls.follow(frame, call)

    def spend(self) -> None:
        """Count one statement towards the limit of the root that is running."""
        self._statements += 1
        if self._statements > gaps.STATEMENTS:
            raise _OutOfSteps

    def run(
        self,
        function: Function,
        arguments: Variables,
        outer: Scope | None = None,
        called: bool = False,
    ) -> Outcome:
        """Run a function. `called`: a parameter without an argument takes its default."""
        key, known = (called, *arguments.items()), self._outcomes[function]
        if not outer and key in known:
            return known[key]
        if function.module.file in self.project.skipped:
            return Outcome(NOTHING, {})
        if function in self._stack or len(self._stack) >= gaps.CALL_DEPTH:
            self._defer(function, arguments, outer)
            return Outcome(self.summary(function, arguments.values()), {})
        self._runs[function] += 1
        if self._runs[function] > gaps.CALLS:
            if (outer and function.relevant) or any(value.held for value in arguments.values()):
                self._gap(function, Cut.CALLS)
            return Outcome(self.summary(function, arguments.values()), {})
        frame = Frame(self, function, outer)
        self._bind_parameters(frame, arguments, called)
        self.walk(frame)
        changed = {
            name: frame.variables[name]
            for name, value in frame.arguments.items()
            if frame.variables[name] is not value and frame.variables[name] != value
        }
        outcome = Outcome(frame.bounded(join(*frame.returned)), changed)
        if not outer:  # a closure also depends on the variables around it
            known[key] = outcome
        return outcome

    def _defer(self, function: Function, arguments: Variables, outer: Scope | None) -> None:
        """Run a call later, on an empty stack, if it brings new text."""
        is_recursive = function in self._stack
        if not is_recursive:
            self.schedule.woken.add(function)
        texts = {
            (function, name, fact.site)
            for name, value in arguments.items()
            for fact in value.held
            if fact.is_text
        }
        if not texts <= self._texts_deferred:
            self._texts_deferred |= texts
            self._deferred.append((function, arguments, outer, is_recursive))

    def walk(self, frame: Frame) -> None:
        """Run the body of the frame's function, then the nested functions that it never calls."""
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
        if names.is_tokenizer_type(module.code(annotation)):
            return replace(value, tokenizer=True)
        cls = self.project.class_named(module, annotation)
        return replace(value, cls=cls) if cls else value

    def blank(self, cls: Class, ref: str = "") -> Value:
        """An instance of a class before its constructor has run."""
        line = self.project.lineage(cls)
        titles = (names.last_name(base) for ancestor in line for base in ancestor.node.bases)
        tokenizer = any(map(names.is_tokenizer_class, [cls.node.name, *titles]))
        return Value(refs=frozenset([ref or cls.ref]), cls=cls, tokenizer=tokenizer)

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
