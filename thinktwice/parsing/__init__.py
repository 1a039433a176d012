"""Parse a model's reply into a typed value. Importing this package does not load DSPy."""

from thinktwice.parsing.answer_type import (
    AnswerType,
    get_answer_type,
    get_task_answer_type,
    is_scalar_task,
    validate_answer_type,
)
from thinktwice.parsing.answer_types.number import convert_to_fraction
from thinktwice.parsing.answer_types.structured import infer_annotation
from thinktwice.parsing.answer_types.text import (
    MAX_NORMALIZED_LENGTH,
    fold_case,
    get_text_key,
    is_code,
    is_same_text,
    strip_article,
    strip_fence,
)
from thinktwice.parsing.conversion import convert_answer
from thinktwice.parsing.extraction import extract_answer, find_answer, find_first, find_mentions
from thinktwice.parsing.fields import (
    FieldError,
    has_misnamed_keys,
    make_json_request,
    parse_fields,
    read_fields,
    read_final_json,
)
from thinktwice.parsing.json_spans import list_leaf_values, locate_json_members
from thinktwice.parsing.numerals import (
    EXPONENT,
    MAX_NUMBER_LENGTH,
    QUANTITY,
    UNGROUPED,
    DecimalMark,
    compute_magnitude,
    has_ambiguous_separator,
    is_english,
    normalize_number,
    strip_thousands_commas,
)
from thinktwice.parsing.prose import Found
from thinktwice.parsing.queries import unwrap_query
from thinktwice.parsing.structures import find_json_values, normalize_field_name

__all__ = [
    "EXPONENT",
    "MAX_NORMALIZED_LENGTH",
    "MAX_NUMBER_LENGTH",
    "QUANTITY",
    "UNGROUPED",
    "AnswerType",
    "DecimalMark",
    "FieldError",
    "Found",
    "compute_magnitude",
    "convert_answer",
    "convert_to_fraction",
    "extract_answer",
    "find_answer",
    "find_first",
    "find_json_values",
    "find_mentions",
    "fold_case",
    "get_answer_type",
    "get_task_answer_type",
    "get_text_key",
    "has_ambiguous_separator",
    "has_misnamed_keys",
    "infer_annotation",
    "is_code",
    "is_english",
    "is_same_text",
    "is_scalar_task",
    "list_leaf_values",
    "locate_json_members",
    "make_json_request",
    "normalize_field_name",
    "normalize_number",
    "parse_fields",
    "read_fields",
    "read_final_json",
    "strip_article",
    "strip_fence",
    "strip_thousands_commas",
    "unwrap_query",
    "validate_answer_type",
]
