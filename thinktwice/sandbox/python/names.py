"""The variable names that a syntax tree reads and assigns."""

import ast
from collections.abc import Iterable


def get_loaded_names(*trees: ast.AST) -> set[str]:
    return _collect_names(trees, ast.Load)


def get_stored_names(*trees: ast.AST) -> set[str]:
    return _collect_names(trees, ast.Store)


def _collect_names(trees: Iterable[ast.AST], context_type: type) -> set[str]:
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {
        node.id
        for node in nodes
        if isinstance(node, ast.Name) and isinstance(node.ctx, context_type)
    }
