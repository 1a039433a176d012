"""Traverse a module tree. DSPy's own traversal skips compiled modules, and enters history."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import dspy


def list_submodules(*modules: dspy.Module) -> list[dspy.Module]:
    """Return `modules` and every module nested in them, once each, in breadth-first order."""
    nodes: list[Any] = list(modules)
    visited_ids = set(map(id, nodes))
    parent_types = (dspy.Module, dict, list, tuple)
    for node in nodes:  # The list is also the queue.
        for _, child in _get_children(node):
            if isinstance(child, parent_types) and id(child) not in visited_ids:
                visited_ids.add(id(child))
                nodes.append(child)
    return [node for node in nodes if isinstance(node, dspy.Module)]


def list_predictors(*modules: dspy.Module) -> list[dspy.Predict]:
    """Return the predictors among `modules` and their submodules."""
    return [module for module in list_submodules(*modules) if isinstance(module, dspy.Predict)]


def walk_submodules(
    module: dspy.Module, *, is_leaf: Callable[[dspy.Module], bool] = lambda module: False
) -> Iterator[tuple[str, dspy.Module]]:
    """Yield each submodule once, under its name in DSPy's state: `a.b`, `a[0]` or `a['key']`.

    As in DSPy's state, the order is depth-first, and nested containers are not entered.

    Args:
        module: The root, which is not yielded.
        is_leaf: Whether to skip the submodules of a module that was yielded.
    """
    visited_ids: set[int] = set()

    def walk_children(parent: dspy.Module, prefix: str) -> Iterator[tuple[str, dspy.Module]]:
        for name, child in _get_named_children(parent):
            if isinstance(child, dspy.Module) and id(child) not in visited_ids:
                visited_ids.add(id(child))
                yield prefix + name, child
                if not is_leaf(child):
                    yield from walk_children(child, f"{prefix}{name}.")

    return walk_children(module, "")


def _get_named_children(module: dspy.Module) -> Iterator[tuple[str, Any]]:
    for name, value in _get_children(module):
        if isinstance(value, dspy.Module):
            yield name, value
            continue
        for key, child in _get_children(value):
            yield f"{name}['{key}']" if isinstance(value, dict) else f"{name}[{key}]", child


def _get_children(node: Any) -> Iterable[tuple[Any, Any]]:
    """Return a module's attributes by name, or a container's items by key or index."""
    if isinstance(node, dspy.Module):
        is_predictor = isinstance(node, dspy.Predict)
        skipped_names = ("history", "demos", "traces", "train") if is_predictor else ("history",)
        return [item for item in vars(node).items() if item[0] not in skipped_names]
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, (list, tuple)) else ()
