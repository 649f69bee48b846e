"""Looking names up in a package's source, without running it."""

import ast
import functools
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, TypeGuard


@dataclass(frozen=True)
class Definition:
    module: str
    node: ast.AST


@dataclass(frozen=True)
class SourceTree:
    """`root` is the folder that holds the package."""

    root: Path

    def find(self, module: str, attribute: str) -> Definition | None:
        """Follows imports and base classes, as far as they stay in the tree."""
        file = self._file(module)
        found = Definition(module, _parse(file)) if file else None
        for name in attribute.split("."):
            found = (self._member(found, name) or _from_outside(found, name)) if found else None
        return found

    def definitions(self, module: str, attribute: str) -> list[Definition]:
        """What `find` gives. Failing that, where a class has the name as a field or sets it on self."""
        if found := self.find(module, attribute):
            return [found]
        owner, _, name = attribute.rpartition(".")
        scope = self.find(module, owner) if owner else None
        return self._assignments(scope, name) if scope else []

    def signature(self, definition: Definition) -> Signature | None:
        """A function's, without annotations. Each default is its text."""
        if not is_function(definition.node):
            return None
        args = definition.node.args
        defaults = [None] * (len(args.posonlyargs + args.args) - len(args.defaults)) + args.defaults
        listed: list[tuple[ast.arg | None, Any]] = [
            *((one, Parameter.POSITIONAL_ONLY) for one in args.posonlyargs),
            *((one, Parameter.POSITIONAL_OR_KEYWORD) for one in args.args),
            (args.vararg, Parameter.VAR_POSITIONAL),
            *((one, Parameter.KEYWORD_ONLY) for one in args.kwonlyargs),
            (args.kwarg, Parameter.VAR_KEYWORD),
        ]
        pairs = zip(listed, [*defaults, None, *args.kw_defaults, None], strict=True)
        return Signature(
            [
                Parameter(one.arg, kind, default=_Text(ast.unparse(default)) if default else Parameter.empty)
                for (one, kind), default in pairs
                if one
            ]
        )

    def parameters(self, definition: Definition) -> Sequence[str]:
        node = definition.node
        if isinstance(node, ast.ClassDef) and _is_dataclass(node):
            fields = [ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)]
            return [*fields, *(name for base in self._bases(definition) for name in self.parameters(base))]
        if isinstance(node, ast.ClassDef):
            constructor = self._member(definition, "__init__")
            return self.parameters(constructor) if constructor else ()
        if is_function(node):
            return [argument.arg for argument in ast.walk(node.args) if isinstance(argument, ast.arg)]
        return ()

    def _assignments(self, scope: Definition, name: str) -> list[Definition]:
        body = getattr(scope.node, "body", ())
        fields = [
            line for line in body if isinstance(line, ast.AnnAssign) and ast.unparse(line.target) == name
        ]
        own = [Definition(scope.module, line) for line in (*fields, *_set_on_self(scope.node).get(name, ()))]
        return own or [one for base in self._bases(scope) for one in self._assignments(base, name)]

    def _file(self, module: str) -> Path | None:
        path = self.root.joinpath(*module.split("."))
        return next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None)

    def _member(self, scope: Definition, name: str) -> Definition | None:
        if not isinstance(scope.node, ast.Module | ast.ClassDef):
            return None
        if name == "__dict__":
            return scope
        # The last binding wins, as an implementation does over its overloads.
        for node in reversed(list(_statements(scope.node))):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self._imported(scope.module, node, alias.name)
            elif name in _names_bound_by(node):
                return Definition(scope.module, node)
        if name == "__init__" and isinstance(scope.node, ast.ClassDef) and _is_dataclass(scope.node):
            return scope
        return next(filter(None, (self._member(base, name) for base in self._bases(scope))), None)

    def _bases(self, scope: Definition) -> Iterator[Definition]:
        for base in getattr(scope.node, "bases", ()):
            parent = self.find(scope.module, ast.unparse(base).partition("[")[0])
            if parent and parent != scope:
                yield parent

    def _imported(self, importer: str, node: ast.ImportFrom, name: str) -> Definition | None:
        file = self._file(importer)
        package = importer if file and file.name == "__init__.py" else importer.rpartition(".")[0]
        source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        if submodule := self._file(f"{source}.{name}"):
            return Definition(f"{source}.{name}", _parse(submodule))
        return self.find(source, name) if self._file(source) else Definition(importer, node)


def _from_outside(scope: Definition, name: str) -> Definition | None:
    """What every class has, if only from a base in another package."""
    is_inherited = isinstance(scope.node, ast.ClassDef) and hasattr(object, name)
    return Definition(scope.module, ast.Pass()) if is_inherited else None


class _Text(str):
    __repr__ = str.__str__


def is_function(node: ast.AST) -> TypeGuard[ast.FunctionDef | ast.AsyncFunctionDef]:
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)


@functools.cache
def _set_on_self(scope: ast.AST) -> dict[str, list[ast.AST]]:
    """By attribute, the statements that assign to it."""
    found: dict[str, list[ast.AST]] = {}
    for line in ast.walk(scope):
        if isinstance(line, ast.Assign | ast.AnnAssign | ast.AugAssign):
            for node in ast.walk(line):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    found.setdefault(ast.unparse(node).removeprefix("self."), []).append(line)
    return found


@functools.cache
def _parse(file: Path) -> ast.Module:
    return ast.parse(file.read_bytes())


def _is_dataclass(node: ast.ClassDef) -> bool:
    return any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list)


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
            yield from node.orelse
        elif isinstance(node, ast.If | ast.Try | ast.With):
            yield from _statements(node)
        else:
            yield node


def _names_bound_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Import):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and node.value):
        names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
        return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []
