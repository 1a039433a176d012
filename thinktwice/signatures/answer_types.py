"""Annotations that this library defines. `thinktwice.parsing.answer_types` handles them."""

from typing import Any


class Math(str):
    """A LaTeX or symbolic answer, compared by mathematical equivalence instead of as text."""

    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        text_schema = core_schema.str_schema(coerce_numbers_to_str=True)
        return core_schema.no_info_after_validator_function(cls, text_schema)
