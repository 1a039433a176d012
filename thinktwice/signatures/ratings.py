"""Decide from a signature whether its outputs are bounded ratings."""

import re

from thinktwice.signatures.annotations import get_choices, unwrap_type
from thinktwice.signatures.numbers import get_bounds, is_numeric_type, list_numeric_choices
from thinktwice.signatures.task import Task, is_generic_answer_name

MAX_RATING = 100
CONVENTIONAL_SCALES = ((1, 5), (1, 10))
_RATING_WORDS = re.compile(
    r"(?i)\b(?:ratings?|scores?|stars|likert|scale (?:of|from)|rate (?:the|this|how|each|it))\b"
    r"|\b(?:bewert|punktzahl|sterne\b|notez|étoiles|calific|puntua[cj]|puntaje|pontua[çc]|estrell?as"
    r"|punteggio|оценк|рейтинг)|评分|評分|打分|評価|採点|평점|점수"
)
_NON_RATING_WORDS = re.compile(
    r"(?i)\b(?:count|num|number|quantity|index|id|code|option|choice|class|category|label"
    r"|anzahl|nummer|nombre|n[uú]m[eé]ro|cantidad|quantit[éà]|quantidade|opci[oó]n|op[çc][ãa]o"
    r"|opzione|[ck]at[eé]gor[ií][ae]|[ck]lass?e|количество|номер|вариант)\b"
    r"|数量|编号|选项|类别|個数|番号|選択肢|개수|번호"
)


def is_rating_task(task: Task) -> bool:
    """Return whether `task` asks for ratings, and for no other number or structure."""
    other_types = [task.outputs[name] for name in task.voted if not _is_rating(task, name)]
    return len(other_types) < len(task.voted) and all(
        (unwrap_type(other) in (str, bool) or get_choices(other)) and not is_numeric_type(other)
        for other in other_types
    )


def _is_rating(task: Task, name: str) -> bool:
    """Bounds alone also fit a count or an option's index, so the signature's words decide."""
    annotation, field = task.outputs[name], task.signature.output_fields[name]
    if not (is_numeric_type(annotation) and (bounds := get_bounds(annotation))):
        return False
    lower, upper = bounds
    if choices := list_numeric_choices(annotation):
        if len(choices) < 3 or len(choices) != upper - lower + 1:
            return False
    elif name in task.decisions:
        return True
    words = name.replace("_", " ")
    if lower not in (0, 1, -upper) or upper > MAX_RATING or _NON_RATING_WORDS.search(words):
        return False
    text = f"{words}. {field.json_schema_extra['desc']}. {task.own_instructions}"
    is_named_scale = bounds in CONVENTIONAL_SCALES and not is_generic_answer_name(name)
    return is_named_scale or bool(_RATING_WORDS.search(text))
