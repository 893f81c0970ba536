"""Refuse the use of an underscored name outside the package that defines it. Run by `make lint`.

    python .ci/check_private_names.py rewardcli

A package here is one folder, so a subpackage does not share its parent's underscored names. An
attribute that none of our packages defines belongs to another library, and is left alone.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def definitions(tree: ast.AST) -> Iterator[str]:
    """Yield the names of a file's functions, classes, variables and attributes of `self`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
                | ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store())
            ):
                yield name


def attributes(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Yield the line and the name of each attribute that a file reads or writes."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "setattr" | "hasattr" | "delattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ):
                yield node.lineno, name


def imports(tree: ast.AST, package: str) -> Iterator[tuple[int, str]]:
    """Yield the line and the full dotted name of everything that a file imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def faults(root: Path) -> Iterator[str]:
    trees = {path: ast.parse(path.read_bytes()) for path in sorted(root.rglob("*.py"))}
    packages = {path: ".".join(path.parent.relative_to(root.parent).parts) for path in trees}
    owners = defaultdict(set)
    for path, tree in trees.items():
        for name in filter(is_private, definitions(tree)):
            owners[name].add(packages[path])

    for path, tree in trees.items():
        package = packages[path]
        for line, dotted in imports(tree, package):
            parts = dotted.split(".")
            private = [i for i, part in enumerate(parts) if is_private(part)]
            if parts[0] == root.name and private:
                holder = ".".join(parts[: private[-1]])
                owner = holder if holder in packages.values() else holder.rpartition(".")[0]
                if owner != package:
                    yield f"{path}:{line}: {parts[private[-1]]} is private to {owner}"
        for line, name in attributes(tree):
            if name in owners and package not in owners[name]:
                yield f"{path}:{line}: {name} is private to {' and '.join(sorted(owners[name]))}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
