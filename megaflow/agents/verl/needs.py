"""Find what a loop's code takes from verl and megaflow lacks, without playing an episode, which may have effects."""

import ast
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

from omegaconf import DictConfig

_CATCHING = {"AttributeError", "ImportError", "ModuleNotFoundError"}
_MISSING = object()


class Need(NamedTuple):
    text: str
    is_certain: bool  # a key of the config may be read only on a path that this run does not take


def missing_from(loop: Any) -> list[Need]:
    """Read the methods of a loop's own classes for attributes, keys and imports that are not there."""
    classes = [each for each in type(loop).__mro__[:-1] if not _is_ours(each)]
    methods = [method for each in classes for method in _methods_of(each)]
    nodes = [node for method in methods for node in ast.walk(method.tree)]
    # What the code sets, or asks about, it does not need from us.
    own = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("hasattr", "getattr", "setattr"):
            own.update(str(name.value) for name in node.args[1:2] if isinstance(name, ast.Constant))
    needs = []
    for method in methods:
        for node, is_conditional in _unguarded(method.tree, is_conditional=False):
            if lack := _lack(node, loop, method.owner, own):
                what, is_key = lack
                place = f"{method.file}, line {method.first_line + getattr(node, 'lineno', 1) - 1}"
                needs.append(Need(f"{what} ({place})", not (is_key and is_conditional)))
    return list(dict.fromkeys(needs))


class _Method(NamedTuple):
    owner: type
    tree: ast.AST
    file: str
    first_line: int


def _methods_of(owner: type) -> Iterator[_Method]:
    for member in vars(owner).values():
        function = inspect.unwrap(member.fget if isinstance(member, property) and member.fget else member)
        if inspect.isfunction(function):
            try:
                lines, first_line = inspect.getsourcelines(function)
                tree = ast.parse("if 1:\n" + textwrap.indent("".join(lines), " "))  # whatever its indentation is
            except (OSError, SyntaxError):
                continue
            yield _Method(owner, tree.body[0].body[0], function.__code__.co_filename, first_line - 1)  # type: ignore[attr-defined]


def _unguarded(node: ast.AST, is_conditional: bool) -> Iterator[tuple[ast.AST, bool]]:
    """Yield the nodes whose lack the code does not catch, and whether each is within a branch."""
    if isinstance(node, ast.Try):
        caught = {name.id for handler in node.handlers for name in ast.walk(handler) if isinstance(name, ast.Name)}
        if caught & _CATCHING:
            return
    yield node, is_conditional
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):  # which has another `self`
            continue
        is_branch = isinstance(node, ast.If | ast.IfExp) and child is not node.test
        is_branch |= isinstance(node, ast.BoolOp) and child is not node.values[0]
        yield from _unguarded(child, is_conditional or is_branch)


def _lack(node: ast.AST, loop: Any, owner: type, own: set[str]) -> tuple[str, bool] | None:
    """Return what a node lacks, and whether that is a key of the config."""
    if isinstance(node, ast.Import):
        missing = [alias.name for alias in node.names if not _can_import(alias.name)]
        return (missing[0], False) if missing else None
    if isinstance(node, ast.ImportFrom) and node.module:
        missing = [alias.name for alias in node.names if not _can_import(node.module, alias.name)]
        return (f"{node.module}.{missing[0]}", False) if missing else None
    if not isinstance(node, ast.Attribute) or node.attr.startswith("__"):
        return None
    holder = _value_of(node.value, loop, owner)
    if holder is _MISSING or (node.attr in own and not isinstance(holder, super)):
        return None
    if _attribute(holder, node.attr) is _MISSING:
        return ast.unparse(node), isinstance(holder, DictConfig)
    return None


def _value_of(node: ast.AST, loop: Any, owner: type) -> Any:
    """Return the object that an expression means, if that is the loop, or one that megaflow has given it."""
    if isinstance(node, ast.Name) and node.id == "self":
        return loop
    if isinstance(node, ast.Call) and ast.unparse(node) == "super()":
        return super(owner, loop)
    if not isinstance(node, ast.Attribute) or (holder := _value_of(node.value, loop, owner)) is _MISSING:
        return _MISSING
    value = _attribute(holder, node.attr)
    return value if isinstance(value, DictConfig) or _is_ours(type(value)) else _MISSING


def _attribute(holder: Any, name: str) -> Any:
    """Return an attribute without running a property of the user's."""
    if isinstance(holder, DictConfig | super) or hasattr(type(holder), "__getattr__"):
        return getattr(holder, name, _MISSING)
    return inspect.getattr_static(holder, name, _MISSING)


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("megaflow.")


def _can_import(module: str, name: str | None = None) -> bool:
    if module.partition(".")[0] != "verl":
        return True
    try:
        imported = importlib.import_module(module)
        if name and not hasattr(imported, name):
            importlib.import_module(f"{module}.{name}")
    except ImportError:
        return False
    return True
