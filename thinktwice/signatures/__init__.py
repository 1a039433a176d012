"""Signatures, the `Math` annotation, and inspection of annotations and records."""

from thinktwice.signatures.answer_types import Math

__all__ = ["Math"]
