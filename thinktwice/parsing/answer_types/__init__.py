"""The implementations of `AnswerType`. Importing a module registers its types."""

from thinktwice.parsing.answer_types import choice, math, number, structured, text

__all__ = ["choice", "math", "number", "structured", "text"]
