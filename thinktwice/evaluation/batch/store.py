"""Read and write a job directory: settings in job.json, and one line per call in answers.jsonl.

docs/batch.md documents the format. Every later release must be able to read it.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from thinktwice.core.redaction import redact_entry
from thinktwice.core.usage import Usage
from thinktwice.evaluation.batch.records import Role
from thinktwice.evaluation.directory import ResultDirectory


class JobStore(ResultDirectory):
    """The files of the job in `directory`, which need not exist yet."""

    FORMAT_VERSION = 1
    SETTINGS_NAME, RESULTS_NAME = "job.json", "answers.jsonl"
    COMMAND, OPTION = "thinktwice run", "output_directory (--job-directory)"

    @contextmanager
    def open_writer(
        self, entries: Mapping[Role, dict[str, Any]]
    ) -> Iterator[Callable[[bytes], None]]:
        """Lock the directory, add `entries` to job.json, and yield `append_line(line)`.

        Raises:
            ConfigError: The directory is locked, or has answers of another program or oracle.
        """
        with self._lock_directory():
            settings = {"format": self.FORMAT_VERSION, "state": {}}
            if self.has_settings or self._results_path.exists():
                settings = self._read_raw_settings()
            for role, entry in entries.items():
                entry = redact_entry(entry)
                # Settings that produced only failures are replaced, so a URL can be corrected.
                if settings.get(role, entry) != entry and self._has_final_answer(role):
                    stored: Any = settings[role]
                    self._validate_unchanged(f"the {role}", stored, entry, ignored_key="")
                settings[role] = entry
            self._write_settings(settings)
            with self._open_results() as append_line:
                yield append_line

    def read_lines(self) -> Iterator[tuple[bytes, dict[str, Any]]]:
        """Yield each line with its data, including failures that were retried later."""
        return (item for _, item in self._scan_results(_decode_line))

    def read_state(self) -> dict[str, Any]:
        """Return `state` of job.json."""
        return self._read_raw_settings()["state"]

    def write_state(self, state: dict[str, Any]) -> None:
        """Set `state` in job.json. Call it inside `open_writer`, which holds the lock."""
        self._write_settings({**self._read_raw_settings(), "state": state})

    def _has_final_answer(self, role: Role) -> bool:
        return any(
            data["role"] == role and data["status"] != "failed" for _, data in self.read_lines()
        )


def _decode_line(line: bytes) -> tuple[bytes, dict[str, Any]]:
    data = json.loads(line)
    Usage(**data["spent"])
    if not (data["role"] in ("program", "oracle") and data["key"] and data["status"]):
        raise ValueError("`role`, `key` or `status` is invalid.")
    return line, data
