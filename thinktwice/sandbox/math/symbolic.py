"""The entry points of a SymPy worker. The slow imports happen before any time limit starts."""

from thinktwice.sandbox.math.algebra import evaluate_algebra, read_algebra
from thinktwice.sandbox.math.equivalence import is_equivalent

__all__ = ["evaluate_algebra", "is_equivalent", "read_algebra"]

is_equivalent(r"\frac{x}{2} + \sqrt{3}", r"\sin(x)^2")  # triggers SymPy's lazy imports
