"""The `AnswerType` interface and its registry. The implementations are in `answer_types/`."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

from thinktwice.core.errors import ConfigError
from thinktwice.signatures.annotations import allows_none, unwrap_type

if TYPE_CHECKING:
    from thinktwice.parsing.extraction import AnswerExtractor
    from thinktwice.signatures.task import Task

_REGISTRY: list[type[AnswerType]] = []


class AnswerType(ABC):
    """How answers of one annotation are requested, extracted, converted and compared.

    To add a type, subclass this in a new file of `answer_types/`, decorate the class with
    `register_answer_type`, and import it in that package. Callers read the class attributes below
    and never test for a subclass.

    Args:
        annotation: The output field's annotation, with any constraints and `| None`.
    """

    name: ClassVar[str]
    """The key of this type in prompt revisions and demo tables, and its name in errors."""
    classes: ClassVar[tuple[type, ...]] = ()
    """The annotations that this type handles, unless it overrides `supports_annotation`."""
    description: ClassVar[str] = "text"
    """The expected format, as a JSON request words it."""
    closing_description: ClassVar[str] = "the answer"
    """The expected format, as `make_closing_request` words it."""
    max_answer_tokens: ClassVar[int | None] = None
    """The `max_tokens` of a request for the answer alone. None leaves the default."""
    is_scalar: ClassVar[bool] = True
    """The answer is one value, which can be extracted from prose."""
    is_numeric: ClassVar[bool] = False
    """The answer is a number, which a program can compute."""
    is_symbolic: ClassVar[bool] = False
    """The answer is a mathematical expression."""
    is_categorical: ClassVar[bool] = False
    """The answer is one of a fixed set of values."""
    is_label: ClassVar[bool] = False
    """The annotation itself lists those values."""
    is_boolean: ClassVar[bool] = False
    """Those values are yes and no."""
    is_free_text: ClassVar[bool] = False
    """The answer has no delimiter, so it extends to the end of the reply."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation

    @classmethod
    def supports_annotation(cls, annotation: Any) -> bool:
        """Return whether this class handles `annotation`, which `unwrap_type` has unwrapped."""
        return annotation in cls.classes

    @abstractmethod
    def make_extractor(self, reply: str) -> AnswerExtractor:
        """Return an extractor of this type's answers in `reply`."""

    @abstractmethod
    def convert_scalar(self, value: Any) -> Any:
        """Return the scalar `value` as this type, or raise ValueError.

        `convert_answer` calls this for each member of a union, and then applies the constraints.
        """

    @abstractmethod
    def compare_values(self, a: Any, b: Any) -> bool:
        """Return whether `a` and `b`, each a typed value or text, are the same answer."""

    def get_options(self) -> dict[str, Any]:
        """Return each name that a reply may use for a categorical answer, with its value."""
        return {}

    def describe_format(self) -> str:
        """Return the expected format in words, for a prompt."""
        return self._describe_value() + self._describe_null("null")

    def make_trigger(self, *, after_reasoning: bool = True) -> str:
        """Return Kojima et al.'s answer trigger, such as "Therefore, the answer (Yes or No) is".

        Args:
            after_reasoning: Whether reasoning precedes the trigger. If not, "Therefore" is omitted.
        """
        subject, null = self._get_trigger_subject(), self._describe_null("None")
        trigger = f"{subject}{null}, is" if null else f"{subject} is"
        return f"Therefore, {trigger}" if after_reasoning else trigger[0].upper() + trigger[1:]

    def make_closing_request(self) -> str:
        """Return a request to end with the answer, which saves a thinking model a second call."""
        answer_format = self.closing_description + self._describe_null("None")
        return f'End your reply with "The answer is" and then {answer_format}.'

    def _describe_value(self) -> str:
        return self.description

    def _describe_null(self, keyword: str) -> str:
        return f", or {keyword} if there is none" if allows_none(self.annotation) else ""

    def _get_trigger_subject(self) -> str:
        return "the answer"


def register_answer_type[T: AnswerType](answer_class: type[T]) -> type[T]:
    """Add `answer_class` to those that `get_answer_type` tries, and return it."""
    _REGISTRY.append(answer_class)
    # The structured type supports every annotation, so it is tried last.
    _REGISTRY.sort(key=lambda registered: not registered.is_scalar)
    return answer_class


def get_answer_type(annotation: Any) -> AnswerType:
    """Return the `AnswerType` of `annotation`."""
    unwrapped = unwrap_type(annotation)
    # Any other annotation may be unhashable.
    find_class = _find_answer_class if type(unwrapped) is type else _find_answer_class.__wrapped__
    return find_class(unwrapped, *_REGISTRY)(annotation)


@lru_cache(maxsize=256)
def _find_answer_class(annotation: Any, *classes: type[AnswerType]) -> type[AnswerType]:
    return next(cls for cls in classes if cls.supports_annotation(annotation))


def get_task_answer_type(task: Task) -> AnswerType:
    """Return the `AnswerType` of `task`'s voted output. Several voted outputs are structured."""
    return get_answer_type(task.outputs[task.answer_field] if len(task.voted) == 1 else dict)


def is_scalar_task(task: Task) -> bool:
    """Return whether `task` has only one output, and that can be extracted from prose."""
    return len(task.outputs) == 1 and get_task_answer_type(task).is_scalar


def validate_answer_type(task: Task, method: str, *, numeric: bool = False) -> None:
    """Raise `ConfigError` unless `task` has one scalar answer.

    Args:
        task: The task to check.
        method: The name of the module, for the error message.
        numeric: Whether the answer must also be a number.
    """
    actual = get_task_answer_type(task)
    if not (actual.is_numeric if numeric else actual.is_scalar):
        names = [cls.name for cls in _REGISTRY if (cls.is_numeric if numeric else cls.is_scalar)]
        raise ConfigError(
            f"{method} needs one answer field of type {', '.join(names)}; this signature's "
            f"is {actual.name} ({', '.join(task.voted)}). Annotate the field, as in "
            "'-> answer: float', or use SelfConsistency."
        )
