"""Options that several commands share, and the parsing of argument values."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.signatures import Math

MAX_QUESTION_LENGTH = 1_000_000
ANSWER_TYPES = {
    "number": float,
    "int": int,
    "float": float,
    "fraction": Fraction,
    "decimal": Decimal,
    "bool": bool,
    "str": str,
    "text": str,
    "math": Math,
}
METHOD_NAMES_HELP = (
    "auto, direct, zero-shot-cot, self-consistency, cot-decoding, mathprompter, rstar, "
    "execution-vote, or a name that --import registers."
)
METHOD_SETTINGS_HELP = "Settings follow a colon: self-consistency:samples=8,cost=0.02."

Model = Annotated[
    str | None,
    typer.Option(
        "--model",
        "-m",
        help="local, provider/model or a profile. Default: THINKTWICE_MODEL, local.",
    ),
]
ApiBase = Annotated[str | None, typer.Option(help="The URL of an OpenAI-compatible server.")]
ModelSettings = Annotated[
    list[str] | None, typer.Option(help="key=value for the model, such as max_tokens=512.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
AnswerType = Annotated[
    str | None, typer.Option("--type", help=f"The answer's type: {', '.join(ANSWER_TYPES)}.")
]
Choices = Annotated[str | None, typer.Option(help="The possible answers, separated by commas.")]
Imports = Annotated[
    list[Path] | None,
    typer.Option(
        "--import", metavar="FILE.py", help="A file that registers your methods. Repeat for more."
    ),
]
TargetAccuracy = Annotated[
    float, typer.Option(min=0.01, max=1, help="The target accuracy of confidence thresholds.")
]
MaxCost = Annotated[float | None, typer.Option(min=0, help="Stop at this many US dollars.")]
Signature = Annotated[
    str | None, typer.Option(help='Fields to match to columns, such as "ticket -> queue".')
]
Instructions = Annotated[str, typer.Option(help="The task, where the questions do not state it.")]
QuestionColumn = Annotated[str | None, typer.Option(help="The column of questions.")]
ContextColumn = Annotated[
    str | None, typer.Option(help="The column of text to prepend to the question.")
]
OptionsColumn = Annotated[str | None, typer.Option(help="The column of multiple-choice options.")]
DecimalMark = Annotated[Literal["point", "comma"] | None, typer.Option(help="The decimal mark.")]
Sheet = Annotated[str | None, typer.Option(help="The workbook's sheet.")]
Encoding = Annotated[str, typer.Option(help="A text file's encoding.")]


def parse_answer_type(type_name: str | None, choices: str | None) -> Any:
    """Return the type that `--type` or `--choices` specifies, or None if neither is set."""
    if choices is not None:
        names = tuple(dict.fromkeys(filter(None, map(str.strip, choices.split(",")))))
        if type_name:
            raise ConfigError(f"--choices conflicts with --type {type_name}. Pass one of them.")
        if len(names) < 2:
            raise ConfigError(f"--choices needs two or more values, as in A,B,C, not {choices!r}.")
        return Literal[names]
    if type_name is not None:
        validate_option("--type", type_name.lower(), ANSWER_TYPES)
        return ANSWER_TYPES[type_name.lower()]
    return None


def parse_model_settings(pairs: list[str] | None, api_base: str | None) -> dict[str, Any]:
    """Return the keywords of `load_lm` that `--model-setting` and `--api-base` specify."""
    from thinktwice.programs import parse_settings

    settings = parse_settings(pairs or [])
    if "name" in settings:
        raise ConfigError("A model has no setting 'name'. Did you mean --model?")
    return {"api_base": api_base, **settings}


def get_shared_api_base(second_model: str, model: str | None, api_base: str | None) -> str | None:
    """Return `api_base` if `second_model` has the provider prefix of `model`, and is no profile."""
    from thinktwice.backends.profiles import read_profiles

    prefixes = {
        name.partition("/")[0] if "/" in name else "" for name in (second_model, model or "")
    }
    has_own_server = "/" not in second_model and second_model in ("local", *read_profiles())
    return api_base if len(prefixes) == 1 and not has_own_server else None


def read_question(argument: str | None) -> str:
    """Return the question in `argument`, or on standard input if `argument` is None or `-`."""
    text = argument
    if argument in (None, "-") and not sys.stdin.isatty():
        text = sys.stdin.buffer.read(MAX_QUESTION_LENGTH + 1).decode("utf-8-sig", "surrogateescape")
    if not text or text.strip() in ("", "-"):
        raise ConfigError('QUESTION is empty. Try: thinktwice solve "What is 12 times 7?"')
    if len(text) > MAX_QUESTION_LENGTH:
        raise ConfigError(f"QUESTION exceeds {MAX_QUESTION_LENGTH:,} characters. Shorten it.")
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise ConfigError("QUESTION is not valid UTF-8. Encode it as UTF-8.")
    return text.strip()


def import_files(paths: list[Path] | None) -> None:
    """Run the Python files at `paths`, so that their methods are registered."""
    from thinktwice.programs import import_file

    with redirect_stdout(sys.stderr):  # Standard output is reserved for the command's result.
        for path in paths or ():
            import_file(path)


def load_metric(reference: str) -> Callable[..., Any]:
    """Return the function that `reference` names as `FILE.py:NAME`."""
    from thinktwice.programs import load_from_file

    file, _, name = reference.rpartition(":")
    if not (Path(file).is_file() and callable(metric := load_from_file(Path(file), name))):
        raise ConfigError(f"--metric must be FILE.py:NAME of a function, not {reference}.")
    return metric
