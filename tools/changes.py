"""What has changed between two releases' source, in the parts of vLLM that the patches rely on."""

import ast
import copy
import difflib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from tools.source_tree import Definition, SourceTree, is_function

# A new function must have this much of a lost one's text to be taken for it.
_SIMILARITY_OF_A_RENAMED = 0.5


@dataclass(frozen=True)
class Change:
    module: str
    attribute: str
    kind: Literal["name", "parameters", "body"]
    detail: str
    diff: str


def changes(names: Iterable[tuple[str, str]], old: SourceTree, new: SourceTree) -> Iterator[Change]:
    """`names` are pairs of a module and an attribute. One that the old release lacks has not changed."""
    for module, attribute in dict.fromkeys(names):
        before, after = old.definitions(module, attribute), new.definitions(module, attribute)
        if not before:
            continue
        if after:
            before, after = _with_readers(before, attribute, old), _with_readers(after, attribute, new)
        kind: Literal["name", "parameters", "body"]
        if not after:
            successor = _successor(module, attribute, old, new)
            after = new.definitions(module, successor) if successor else []
            kind, detail = "name", f"gone; perhaps it is now {successor}" if successor else "gone"
        elif detail := _changed_parameters(_parameters(before[0], old), _parameters(after[0], new)):
            kind = "parameters"
        elif _lines(before) != _lines(after):
            kind = "body"
        else:
            continue
        diff = list(difflib.unified_diff(_lines(before), _lines(after), lineterm=""))[2:]
        counts = " ".join(f"{sign}{sum(line.startswith(sign) for line in diff)}" for sign in "+-")
        yield Change(module, attribute, kind, detail or f"{counts} lines", "\n".join(diff))


def _with_readers(found: list[Definition], attribute: str, source: SourceTree) -> list[Definition]:
    """Replacing a constant has no effect once its module copies it at import, or no longer reads it."""
    module = source.find(found[0].module, "__dict__")
    if not module or "." in attribute or not isinstance(found[0].node, ast.Assign | ast.AnnAssign):
        return found
    statements = (node for node in ast.walk(module.node) if isinstance(node, ast.stmt))
    simple = (node for node in statements if not hasattr(node, "body") and node is not found[0].node)
    readers = (node for node in simple if any(getattr(one, "id", "") == attribute for one in ast.walk(node)))
    return [*found, *(Definition(module.module, node) for node in readers)]


def _successor(module: str, attribute: str, old: SourceTree, new: SourceTree) -> str | None:
    """The function that is new beside a lost one, and most like it."""
    lost = old.definitions(module, attribute)
    owner, dot, _ = attribute.rpartition(".")
    scope = new.find(module, owner or "__dict__")
    if not scope or not is_function(lost[0].node):
        return None
    words, similarities = " ".join(_lines(lost)).split(), {}
    for node in filter(is_function, getattr(scope.node, "body", ())):
        if not old.find(module, name := f"{owner}{dot}{node.name}"):
            other = " ".join(_lines([Definition(module, node)])).split()
            similarities[name] = difflib.SequenceMatcher(None, words, other, autojunk=False).ratio()
    best = max(similarities, key=similarities.__getitem__, default=None)
    return best if best and similarities[best] >= _SIMILARITY_OF_A_RENAMED else None


def _parameters(definition: Definition, source: SourceTree) -> list[str]:
    signature = source.signature(definition)
    return (
        [str(one) for one in signature.parameters.values()] if signature else [*source.parameters(definition)]
    )


def _changed_parameters(before: Sequence[str], after: Sequence[str]) -> str:
    lost = [f"-{one}" for one in before if one not in after]
    gained = [f"+{one}" for one in after if one not in before]
    return "" if before == after else ", ".join(lost + gained) or f"reordered to ({', '.join(after)})"


def _lines(definitions: Iterable[Definition]) -> list[str]:
    """In one layout, and without comments and docstrings."""
    nodes = (_WithoutDocstrings().visit(copy.deepcopy(_own_part(one.node))) for one in definitions)
    return [line for node in nodes if node for line in ast.unparse(node).splitlines()]


def _own_part(node: ast.AST) -> ast.AST:
    """A class stands for its constructor here. Its methods are compared only where they are named."""
    if not isinstance(node, ast.ClassDef):
        return node
    return ast.Module([line for line in node.body if not is_function(line) or line.name == "__init__"], [])


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str) else node
