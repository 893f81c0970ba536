"""The audited files: their functions, classes and imports, and what each import points to."""

import ast
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path

from rewardcli.audit import names
from rewardcli.errors import InputError, first_line
from rewardcli.progress import Progress, size

MAX_BYTES = 5_000_000
TOO_DEEP = "it nests too deeply"

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_NOT_SOURCE = {"__pycache__", "node_modules", "site-packages"}
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


@dataclass(eq=False)
class Function:
    """A function, a method, a lambda, or the top level of a module."""

    module: "Module"
    node: FunctionNode | ast.Module
    name: str
    owner: "Class | None" = None

    @cached_property
    def text(self) -> str:
        if isinstance(self.node, ast.Module):
            return self.module.text
        return "\n".join(self.module.lines[self.node.lineno - 1 : self.node.end_lineno])

    @cached_property
    def relevant(self) -> bool:
        return self.module.relevant and names.is_relevant(self.text)

    @cached_property
    def decorators(self) -> set[str]:
        return {names.last_name(node) for node in getattr(self.node, "decorator_list", ())}

    @property
    def length(self) -> int:
        return self.text.count("\n") + 1

    def mentions(self, word: str) -> bool:
        return word in self.text and bool(
            re.search(rf"{re.escape(word)}\b(?<!\w{re.escape(word)})", self.text)
        )


@dataclass(eq=False)
class Class:
    module: "Module"
    node: ast.ClassDef
    methods: dict[str, Function] = field(default_factory=dict)


@dataclass
class Symbols:
    top: Function
    functions: list[Function] = field(default_factory=list)  # not those nested in functions
    classes: dict[ast.ClassDef, Class] = field(default_factory=dict)
    defined: dict[str, Function | Class] = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)  # local name -> dotted name
    stars: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Module:
    file: str
    name: str  # dotted; a package's ends in `__init__`
    text: str
    relevant: bool
    tree: ast.Module | None  # kept only where it is sure to be needed: trees are large

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def on_topic(self) -> bool:
        return names.is_on_topic(self.text)

    @cached_property
    def symbols(self) -> Symbols:
        tree = self.tree or _parse(self.text)
        found = Symbols(Function(self, tree, "<module>"))
        pending: list[tuple[ast.AST, Function | Class]] = [(n, found.top) for n in tree.body[::-1]]
        while pending:
            node, parent = pending.pop()
            parent = self._declare(node, parent, found)
            for block in _BLOCKS:
                if children := getattr(node, block, None):
                    pending.extend((child, parent) for child in reversed(children))
        return found

    def _declare(self, node: ast.AST, parent: Function | Class, found: Symbols) -> Function | Class:
        """Note what a statement defines, and return the parent of the statements in it."""
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            function = Function(self, node, node.name)
            if isinstance(parent, Class):
                function.owner = parent
                if "setter" not in function.decorators:
                    parent.methods[node.name] = function
            elif parent is found.top:
                found.defined[node.name] = function
            else:
                return function
            found.functions.append(function)
            return function
        if isinstance(node, ast.ClassDef):
            cls = found.classes[node] = Class(self, node)
            if parent is found.top:
                found.defined[node.name] = cls
            return cls
        if isinstance(node, ast.Import):
            for alias in node.names:
                head = alias.name.partition(".")[0]
                found.imports[alias.asname or head] = alias.name if alias.asname else head
        elif isinstance(node, ast.ImportFrom):
            package = self.name.split(".")[: -node.level] if node.level else []
            origin = [*package, node.module] if node.module else package
            for alias in node.names:
                if alias.name == "*":
                    found.stars.append(".".join(origin))
                else:
                    found.imports[alias.asname or alias.name] = ".".join([*origin, alias.name])
        return parent


Definition = Function | Class | Module


class Project:
    def __init__(self, path: Path, progress: Progress) -> None:
        self.root = path if path.is_dir() else path.parent
        self.modules: list[Module] = []
        self.skipped: dict[str, str] = {}  # file -> why
        self._by_suffix: dict[str, list[Module]] = defaultdict(list)
        self._lineages: dict[Class, list[Class]] = {}
        self._mentions: dict[str, list[Module]] = {}
        # The folders above the root give relative imports and absolute ones a common spelling.
        self._prefix = self.root.resolve().parts[1:]
        files = self._python_files(path)
        for done, file in enumerate(files, 1):
            self._read(file)
            progress("Reading", done, len(files), "files")

    def _python_files(self, path: Path) -> list[Path]:
        if not path.exists():
            raise InputError(f"{path} does not exist.", "Give a Python file or a folder of them.")
        if not path.is_dir():
            return [path]
        found = []
        for folder, subfolders, files in os.walk(path, onerror=self._skip_folder):
            subfolders[:] = [name for name in subfolders if _holds_source(Path(folder, name))]
            found += [Path(folder, name) for name in files if name.lower().endswith(".py")]
        if not found:
            raise InputError(f"{path} holds no Python files.", "Give the folder of the source.")
        return sorted(found)

    def _skip_folder(self, error: OSError) -> None:
        self.skipped[os.path.relpath(error.filename, self.root)] = str(error.strerror)

    def _read(self, path: Path) -> None:
        relative = path.relative_to(self.root)
        file = relative.as_posix()
        try:
            if not path.is_file():
                self.skipped[file] = "it is not a regular file"
                return
            if (length := path.stat().st_size) > MAX_BYTES:
                self.skipped[file] = f"it is {size(length)}, over the limit of {size(MAX_BYTES)}"
                return
            text = decode_source(path.read_bytes())
            tree = _parse(text)
        except (RecursionError, MemoryError):  # how the parser reports a full stack
            self.skipped[file] = TOO_DEEP
        except (SyntaxError, ValueError, LookupError) as error:
            self.skipped[file] = (
                f"it does not parse: {first_line(error).replace('<unknown>, ', '')}"
            )
        except OSError as error:
            self.skipped[file] = f"it cannot be read: {error.strerror}"
        else:
            parts = [part.replace(".", "_") for part in (*self._prefix, *relative.parts[:-1])]
            parts.append(relative.stem)
            relevant = names.is_relevant(text)
            module = Module(file, ".".join(parts), text, relevant, tree if relevant else None)
            self.modules.append(module)
            if parts[-1] == "__init__":
                parts.pop()
            for start in range(len(parts)):
                self._by_suffix[".".join(parts[start:])].append(module)

    def mentioning(self, word: str) -> list[Module]:
        if word not in self._mentions:
            self._mentions[word] = [module for module in self.modules if word in module.text]
        return self._mentions[word]

    def module(self, dotted: str, importer: Module) -> Module | None:
        """The module that an import names; of several, the nearest."""
        if dotted in sys.stdlib_module_names:
            return None
        return max(
            (module for module in self._by_suffix.get(dotted, ()) if module is not importer),
            key=lambda m: (len(os.path.commonpath([m.file, importer.file])), -len(m.file)),
            default=None,
        )

    def home(self, module: Module, name: str) -> tuple[Module, str]:
        """Where a global name is bound, following imports as far as the tree reaches."""
        seen = set()
        while (module, name) not in seen and name not in module.symbols.defined:
            seen.add((module, name))
            if dotted := module.symbols.imports.get(name):
                package, _, original = dotted.rpartition(".")
                if not self.module(dotted, module) and (origin := self.module(package, module)):
                    module, name = origin, original
            else:
                starred = (self.module(star, module) for star in module.symbols.stars)
                module = next((m for m in starred if m and m.symbols.top.mentions(name)), module)
        return module, name

    def definition(self, module: Module, name: str) -> Definition | None:
        module, name = self.home(module, name)
        symbols = module.symbols
        return symbols.defined.get(name) or self.module(symbols.imports.get(name, ""), module)

    def class_named(self, module: Module, node: ast.expr) -> Class | None:
        """The class of the tree that a base or an annotation names."""
        if isinstance(node, ast.Subscript):
            return self.class_named(module, node.value)
        found: Definition | None = module
        for name in names.dotted(node).split("."):
            found = self.definition(found, name) if isinstance(found, Module) else None
        return found if isinstance(found, Class) else None

    def lineage(self, cls: Class) -> list[Class]:
        """The class and its ancestors in the tree, in the order that methods are looked up."""
        if cls not in self._lineages:
            self._lineages[cls] = [cls]  # ends a cycle of bases
            bases = (self.class_named(cls.module, base) for base in cls.node.bases)
            line = [c for base in bases if base for c in self.lineage(base) if c is not cls]
            self._lineages[cls] = [cls, *reversed(dict.fromkeys(reversed(line)))]
        return self._lineages[cls]

    def subclasses(self, cls: Class) -> Iterator[Class]:
        for module in self.mentioning(cls.node.name):
            for other in module.symbols.classes.values():
                if cls in self.lineage(other)[1:]:
                    yield other

    def methods_named(self, name: str) -> list[Function]:
        modules = self.mentioning(f"def {name}(")
        return [f for m in modules for f in m.symbols.functions if f.owner and f.name == name]


def find_method(classes: Iterable[Class], name: str) -> Function | None:
    return next((cls.methods[name] for cls in classes if name in cls.methods), None)


def _holds_source(folder: Path) -> bool:
    if folder.name.startswith(".") or folder.name in _NOT_SOURCE:
        return False
    return not os.path.exists(folder / "pyvenv.cfg")  # noqa: PTH110 (Path.exists can raise)


def _parse(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # bad escapes are not ours to report
        return ast.parse(text)
