"""DSPy's private API: each name that we use exists, and only one file uses them."""

import ast
from pkgutil import resolve_name

import dspy
import pytest

from tests.helpers import ROOT
from thinktwice.backends import dspy_internals

PUBLIC_MODULES = {
    "dspy",
    "dspy.adapters",
    "dspy.clients.engines",
    "dspy.experimental",
    "dspy.lm15",
    "dspy.utils.callback",
}


@pytest.mark.parametrize("name", dspy_internals.PRIVATE_NAMES)
def test_private_name_exists_in_dspy(name):
    assert resolve_name(name) is not None


@pytest.mark.parametrize("name", dspy_internals.LM_ATTRIBUTES)
def test_private_attribute_exists_on_lm(name):
    assert hasattr(dspy.LM("openai/m"), name)


def test_other_files_import_only_public_dspy_modules():
    imported = {
        node.module
        for path in (ROOT / "thinktwice").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "dspy"
    }
    assert imported <= PUBLIC_MODULES
