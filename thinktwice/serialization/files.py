"""The saved file: DSPy's state, which `module.load` reads, and a record under "thinktwice"."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dspy
from pydantic import BaseModel, PydanticUserError
from pydantic_core import PydanticSerializationError

from thinktwice.backends.dspy_internals import get_dependency_versions
from thinktwice.core.errors import ConfigError
from thinktwice.core.module_tree import list_submodules
from thinktwice.core.values import convert_to_json
from thinktwice.serialization.arguments import ArgumentLoader, dump_argument
from thinktwice.serialization.config import get_construction
from thinktwice.serialization.identity import compute_program_digest, dump_demos
from thinktwice.serialization.models import dump_dspy_lm_state, dump_model, load_model
from thinktwice.serialization.nesting import (
    CalibratedPart,
    list_calibrated_parts,
    wrap_calibrated_parts,
)
from thinktwice.serialization.types import NeedsCodeError

FORMAT_VERSION = 2
"""The latest that this release reads. A file has the earliest version that can express it."""
_LEARNED_KEYS = ("signature", "demos", "fields")


class ProgramRecord(BaseModel):
    """The object under "thinktwice". docs/calibration.md describes its keys."""

    format: int = 1
    program: dict[str, Any] | None = None
    needs_program: str = "it holds only prompts and demos"
    models: dict[str, dict[str, Any]] = {}
    calibration: dict[str, Any] | None = None


def write_program(program: dspy.Module, path: Path) -> None:
    """Write `program` to the JSON file at `path` atomically."""
    is_calibrated = isinstance(program, CalibratedPart)
    text = json.dumps(program.dump_state() if is_calibrated else dump_program(program), indent=2)
    with stage_files(path.parent) as staging_directory:
        (staging_directory / path.name).write_text(text + "\n", encoding="utf-8")


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a private directory, then move each file in it to `directory` atomically."""
    if not directory.is_dir():
        raise ConfigError(f"Cannot save to {directory}: there is no such directory. Create it.")
    with TemporaryDirectory(prefix=".thinktwice-", dir=directory) as staging_directory:
        yield Path(staging_directory)
        for file in list(Path(staging_directory).iterdir()):
            file.replace(directory / file.name)


def dump_program(
    program: dspy.Module, calibration: Any = None, format_version: int = 1
) -> dict[str, Any]:
    """Return the content of a saved file. A calibrated part has such content under its name."""
    unfrozen = _copy_unfrozen(program)
    predictors = dict(unfrozen.named_predictors())
    states = {name: _dump_predictor(predictor) for name, predictor in predictors.items()}
    states |= {name: part.dump_state() for name, part in list_calibrated_parts(unfrozen)}
    record = {
        "format": format_version,
        **_dump_construction(program),
        "models": {name: dump_model(p.lm) for name, p in predictors.items() if p.lm},
        "calibration": calibration,
    }
    metadata = {"dependency_versions": get_dependency_versions()}
    content: dict[str, Any] = convert_to_json(
        {**states, "metadata": metadata, "thinktwice": record}, "strict"
    )
    return content


def _dump_predictor(predictor: dspy.Predict) -> dict[str, Any]:
    lm_state = predictor.lm and dump_dspy_lm_state(predictor.lm)
    return {**predictor.dump_state(), "demos": dump_demos(predictor), "lm": lm_state}


def _copy_unfrozen(program: dspy.Module) -> dspy.Module:
    """Return a copy in which DSPy finds the predictors of all parts that are not calibrated."""
    copy = program.deepcopy()
    for module in list_submodules(copy):
        module._compiled = isinstance(module, CalibratedPart)
    return copy


def _dump_construction(program: dspy.Module) -> dict[str, Any]:
    try:
        saved = dump_argument(program)
        if _was_modified(program):
            raise NeedsCodeError("one of its settings was changed after it was built")
    except NeedsCodeError as error:
        return {"program": None, "needs_program": str(error)}
    except PydanticUserError, PydanticSerializationError:
        return {"program": None, "needs_program": "one of its types or defaults has no JSON form"}
    return {"program": saved}


def _was_modified(program: dspy.Module) -> bool:
    """Return whether its constructor's arguments and learned state no longer reproduce it."""
    try:
        rebuilt = _rebuild_value(program)
    except TypeError as error:  # A user's method may require `demos`, which is not recorded.
        raise NeedsCodeError(f"its recorded arguments do not rebuild it ({error})") from None
    predictor_lists = (module.named_sub_modules(dspy.Predict) for module in (rebuilt, program))
    for (_, new), (_, original) in zip(*predictor_lists, strict=False):
        new.signature = new.signature.load_state(original.signature.dump_state())
        new.demos, new.lm = original.demos, original.lm
    return compute_program_digest(rebuilt) != compute_program_digest(program)


def _rebuild_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map(_rebuild_value, value))
    if not isinstance(value, dspy.Module) or not (construction := get_construction(value)):
        return value
    kwargs = {name: _rebuild_value(argument) for name, argument in construction.named.items()}
    return type(value)(*_rebuild_value(construction.arguments), **kwargs)


class SavedProgram:
    """A parsed file.

    Args:
        path: The file to read. If `content` is provided, it only names that in errors.
        content: A result of `dump_program`.
    """

    def __init__(self, path: str | Path, content: dict[str, Any] | None = None) -> None:
        self._path = path
        with self.translate_errors():
            self._content = json.loads(Path(path).read_bytes()) if content is None else content
            record = self._content.get("thinktwice") or {}
            if record and record["format"] > FORMAT_VERSION:
                raise ConfigError(
                    f"It has format version {record['format']}, from a newer thinktwice; this "
                    f"release reads up to {FORMAT_VERSION}. Upgrade thinktwice."
                )
            self._record = ProgramRecord.model_validate(record)
        self.calibration = self._record.calibration

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise each error that invalid content causes as a `ConfigError` that names the file."""
        try:
            yield
        except ConfigError as error:
            raise type(error)(f"Cannot load {self._path}: {error}") from None
        except OSError as error:
            raise ConfigError(f"Cannot load {self._path}: {error.strerror}.") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ConfigError(
                f"{self._path} is not a saved program, is damaged, or was saved from a program "
                f"with another structure ({type(error).__name__}: {error})."
            ) from None

    def build_program(
        self,
        loader: ArgumentLoader,
        program: dspy.Module | None,
        allow_unsafe_lm_state: bool = False,
    ) -> dspy.Module:
        """Return a program with the saved state, without the top-level calibration.

        Args:
            loader: Builds the saved constructor call, and the saved models.
            program: The program to copy, or None to build one from the file.
            allow_unsafe_lm_state: As in DSPy: also restore each LM's address and class.
        """
        if program is None:
            if not self._record.program:
                raise ConfigError(
                    f"It cannot be built from the file, as {self._record.needs_program}. "
                    "Pass one of the same structure, as in load(path, MyProgram())."
                )
            program = loader.load_argument(self._record.program)
        program, states = _copy_unfrozen(program), self._content
        for name, part in wrap_calibrated_parts(program, states):
            part.load_state(
                states[name], allow_unsafe_lm_state=allow_unsafe_lm_state, loader=loader
            )
        for name, predictor in program.named_predictors():
            # DSPy would set any attribute that a file names.
            state = {key: value for key, value in states[name].items() if key in _LEARNED_KEYS}
            state["lm"] = states[name]["lm"] if allow_unsafe_lm_state else None
            own_lm, saved_lm = predictor.lm, self._record.models.get(name)
            predictor.load_state(state, allow_unsafe_lm_state=allow_unsafe_lm_state)
            predictor.lm = (
                predictor.lm or own_lm or (saved_lm and load_model(saved_lm, loader.models))
            )
        return program
