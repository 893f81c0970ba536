"""The global names of modules."""

import builtins
from typing import TYPE_CHECKING

from rewardcli.audit.frame import Frame, identified
from rewardcli.audit.source import Module
from rewardcli.audit.values import NOTHING, Target, Value, join

if TYPE_CHECKING:
    from rewardcli.audit.engine import Engine

_BUILTINS = frozenset(dir(builtins))


class Globals:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._project = engine.project
        self._frames: dict[Module, Frame] = {}
        self._fixed: dict[tuple[Module, str], Value] = {}  # definitions, imports and builtins
        self._written: dict[tuple[Module, str], Value] = {}  # by functions

    def run(self, module: Module, again: bool = False) -> Frame:
        """The top level of a module, once it has run."""
        if again or module not in self._frames:
            frame = self._frames[module] = Frame(self._engine, module.symbols.top)
            self._engine.walk(frame)
        return self._frames[module]

    def read(self, module: Module, name: str) -> Value:
        place = module, name
        if known := self._fixed.get(place):
            return known
        home, name = self._project.home(module, name)
        if definition := self._project.definition(home, name):
            return self._fixed.setdefault(place, Value(targets=(Target(definition),)))
        is_builtin = name in _BUILTINS and f"\n{name} =" not in home.text
        if imported := home.symbols.imports.get(name, name if is_builtin else ""):
            value = identified(Value(refs=frozenset([imported])), name, home.file, home)
            return self._fixed.setdefault(place, value)
        value = NOTHING
        if home.relevant or home.symbols.top in self._engine.schedule.woken:
            value = self.run(home).variables.get(name, NOTHING)
        value = join(value, self._written.get((home, name), value))
        return identified(value, name, home.file, home)

    def member(self, module: Module, name: str) -> Value:
        """`module.name`, which may be a submodule."""
        submodule = self._project.module(f"{module.name.removesuffix('.__init__')}.{name}", module)
        if submodule and name not in module.symbols.imports:
            return Value(targets=(Target(submodule),))
        return self.read(module, name)

    def write(self, module: Module, name: str, value: Value) -> None:
        place = self._project.home(module, name)
        kept = self._written.get(place, NOTHING)
        if value.adds_to(kept):
            self._written[place] = join(kept, value)
            self._engine.wake(self._engine.schedule.functions_with(name))
