"""What the directories of evaluation runs and of batch jobs share: a lock, settings and a log."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock, Timeout

from thinktwice.core.errors import ConfigError
from thinktwice.core.redaction import compute_fingerprint, is_fingerprint, redact_errors


class ResultDirectory:
    """A JSON file of settings, and a JSON Lines file of results that is only appended to."""

    FORMAT_VERSION: ClassVar[int]
    SETTINGS_NAME: ClassVar[str]
    RESULTS_NAME: ClassVar[str]
    COMMAND: ClassVar[str]
    """The command that writes the directory, for error messages."""
    OPTION: ClassVar[str]
    """The option that selects the directory, for error messages."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory)
        self._settings_path = self.directory / self.SETTINGS_NAME
        self._results_path = self.directory / self.RESULTS_NAME

    @property
    def has_settings(self) -> bool:
        return self._settings_path.exists()

    @contextmanager
    def _lock_directory(self) -> Iterator[None]:
        lock = FileLock(self._settings_path.with_suffix(".lock"))
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            raise ConfigError(
                f"Another run is writing to {self.directory}. Wait for it, or choose another "
                f"{self.OPTION}."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.directory}: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def _read_raw_settings(self) -> Any:
        try:
            settings = json.loads(self._settings_path.read_bytes())
            is_newer = settings["format"] > self.FORMAT_VERSION
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"{self.directory} has no readable {self.SETTINGS_NAME}. Pass a directory that "
                f"`{self.COMMAND}` wrote."
            ) from error
        if is_newer:
            raise ConfigError(
                f"{self._settings_path} has format version {settings['format']}; this release "
                f"reads up to {self.FORMAT_VERSION}. Upgrade thinktwice."
            )
        return settings

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        temporary_path = self._settings_path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        temporary_path.replace(self._settings_path)

    def _scan_results[T](self, decode_line: Callable[[bytes], T]) -> Iterator[tuple[int, T]]:
        """Yield the byte offset and the decoded value of each complete line."""
        if not self._results_path.exists():
            return
        with self._results_path.open("rb") as file:
            offset = 0
            for line_number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return  # It is still being written, or its writer was killed.
                try:
                    value = decode_line(line)
                except (ValueError, LookupError, TypeError) as error:
                    raise ConfigError(
                        f"Line {line_number} of {self._results_path} is corrupt. Delete that line; "
                        "the next run will repeat its question."
                    ) from error
                yield offset, value
                offset += len(line)

    @contextmanager
    def _open_results(self) -> Iterator[Callable[[bytes], None]]:
        """Remove an incomplete last line, and yield `append_line(line)`."""
        with self._results_path.open("a+b") as file:
            file.seek(0)
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))

            def append_line(line: bytes) -> None:
                file.write(line)
                file.flush()

            yield append_line

    def _validate_unchanged(
        self, label: str, stored: Mapping[str, Any], current: Mapping[str, Any], *, ignored_key: str
    ) -> None:
        changes = _describe_changes({**stored, ignored_key: None}, {**current, ignored_key: None})
        if description := "; ".join(changes):
            raise ConfigError(
                f"{self.directory} has results for other settings. In {label}, {description}. "
                f"Choose another {self.OPTION}, or restore the settings."
            )


def encode_line(result: Mapping[str, Any], secrets: list[str]) -> bytes:
    """Return `result` as a line of the results file, with `secrets` removed from its errors."""
    return json.dumps(redact_errors(result, secrets), default=str).encode() + b"\n"


def _describe_changes(stored: Any, current: Any, name: str = "") -> Iterator[str]:
    """Yield a phrase for each value that differs. Digests and fingerprints are not quoted."""
    if isinstance(stored, dict) and isinstance(current, dict):
        for key in {**stored, **current}:
            yield from _describe_changes(stored.get(key), current.get(key), key)
    elif is_fingerprint(stored) or is_fingerprint(current):
        # One side is a plain value if the allow-list has changed since the run was stored.
        if compute_fingerprint(name, stored) != compute_fingerprint(name, current):
            yield f"the {name} changed"
    elif stored != current:
        is_hash = name == "content" or "fingerprint:" in f"{stored}{current}"
        yield f"the {name} changed" if is_hash else f"{name} was {stored} and is {current}"
