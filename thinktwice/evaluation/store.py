"""Read and write a run directory: settings in run.json, and one line per result in results.jsonl.

docs/evaluation.md documents the format. Every later release must be able to read it.
"""

import json
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from thinktwice.core.errors import ConfigError
from thinktwice.core.redaction import (
    list_secrets,
    redact_entry,
    redact_errors,
)
from thinktwice.evaluation.directory import ResultDirectory, encode_line
from thinktwice.evaluation.records import (
    DataEntry,
    MethodEntry,
    Row,
    RunSettings,
    SavedProgramEntry,
    StoredUsage,
    format_configuration_key,
    get_configuration_key,
    get_held_out_ids,
)
from thinktwice.serialization.migrations import list_changed_revisions, migrate_run_program

LEGACY_DIGEST_KEY = "content_with_credentials"
"""A key of `MethodEntry["program"]` that is used to resume older runs, and is never stored."""


class RunStore(ResultDirectory):
    """The files of the run in `directory`, which need not exist yet."""

    FORMAT_VERSION = 1
    SETTINGS_NAME, RESULTS_NAME = "run.json", "results.jsonl"
    COMMAND, OPTION = "thinktwice eval", "--out"

    def read_settings(self) -> RunSettings:
        """Return run.json. It is redacted here too, because older releases stored plain values."""
        settings: RunSettings = self._read_raw_settings()
        return {**settings, "methods": [redact_method(entry) for entry in settings["methods"]]}

    def read_all_rows(self) -> Iterator[Row]:
        """Yield every stored row, including failures that were retried later."""
        return (row for _, row in self._scan_rows())

    def read_rows_by_question(self) -> Iterator[list[Row]]:
        """Yield the latest row of each configuration, for each attempted question in id order.

        A question that became a demo after it was scored is omitted.
        """
        settings = self._read_raw_settings()
        if not self._results_path.exists():
            return
        secrets = _list_secrets(settings["methods"])
        latest_offsets = {
            get_configuration_key(entry): array("q", [-1]) * settings["data"]["questions"]
            for entry in settings["methods"]
        }
        held_out_ids = get_held_out_ids(settings["methods"])
        for offset, row in self._scan_rows():
            key = get_configuration_key(row)
            if key in latest_offsets and row["id"] not in held_out_ids:
                latest_offsets[key][row["id"] - 1] = offset
        with self._results_path.open("rb") as file:

            def read_row(offset: int) -> Row:
                file.seek(offset)
                return redact_errors(json.loads(file.readline()), secrets)

            for offsets in zip(*latest_offsets.values(), strict=True):
                if rows := [read_row(offset) for offset in offsets if offset >= 0]:
                    yield rows

    @contextmanager
    def open_writer(
        self, data: DataEntry, methods: list[MethodEntry]
    ) -> Iterator[Callable[[Row], None]]:
        """Lock the directory, add the settings to run.json, and yield `append_row(row)`.

        Raises:
            ConfigError: The directory is locked, or has results for other data or settings.
        """
        with self._lock_directory():
            settings = self._merge_settings(data, methods)
            self._redact_stored_rows()
            self._write_settings(settings)
            secrets = _list_secrets(methods)
            with self._open_results() as append_line:
                yield lambda row: append_line(encode_line(row, secrets))

    def record_saved_program(self, saved: SavedProgramEntry) -> None:
        """Set `saved` in run.json. Call it inside `open_writer`, which holds the lock."""
        self._write_settings({**self.read_settings(), "saved": saved})

    def _scan_rows(self) -> Iterator[tuple[int, Row]]:
        """Return an iterator of each row with its byte offset."""
        if not self._results_path.exists():
            return iter(())
        question_count = self._read_raw_settings()["data"]["questions"]
        return self._scan_results(lambda line: _decode_row(line, question_count))

    def _redact_stored_rows(self) -> None:
        """Remove secrets from an older release's rows, while its run.json still lists them."""
        if not self._results_path.exists():
            return
        if secrets := _list_secrets(self._read_raw_settings()["methods"]):
            temporary_path = self._results_path.with_suffix(".tmp")
            with temporary_path.open("wb") as file:
                file.writelines(encode_line(row, secrets) for row in self.read_all_rows())
            temporary_path.replace(self._results_path)

    def _merge_settings(self, data: DataEntry, methods: list[MethodEntry]) -> RunSettings:
        """Return the stored settings with `methods` added. Delete failures on other data."""
        settings = RunSettings(format=self.FORMAT_VERSION, data=data, methods=[])
        if self.has_settings or self._results_path.exists():
            settings = self.read_settings()
        # Settings that produced only failures are discarded, so a mistyped URL can be corrected.
        keys_with_results = {
            get_configuration_key(row) for row in self.read_all_rows() if row["outcome"] != "failed"
        }
        if keys_with_results:
            self._validate_unchanged("the data", settings["data"], data, ignored_key="name")
        elif settings["data"] != data:
            self._results_path.unlink(missing_ok=True)
            settings["data"] = data
        entries = {
            key: entry
            for entry in settings["methods"]
            if (key := get_configuration_key(entry)) in keys_with_results
        }
        for entry in map(redact_method, methods):
            legacy_digest = entry["program"].pop(LEGACY_DIGEST_KEY, None)
            if stored := entries.get(get_configuration_key(entry)):
                self._validate_resumable(stored, entry, legacy_digest)
                entry["asked"] = max(entry["asked"], stored["asked"])
            entries[get_configuration_key(entry)] = entry
        settings["methods"] = list(entries.values())
        return settings

    def _validate_resumable(
        self, stored: MethodEntry, current: MethodEntry, legacy_digest: str | None
    ) -> None:
        program = migrate_run_program(stored["program"], current["program"], legacy_digest)
        revisions = current["program"]["revisions"]
        if changed_revisions := list_changed_revisions(program.get("revisions"), revisions):
            raise ConfigError(
                f"{self.directory} has results of {current['method']} from a release with "
                f"other prompts or algorithms ({', '.join(changed_revisions)}). Choose another "
                "--out. `thinktwice report` still reads these results."
            )
        # With equal revisions, the release number does not affect the results.
        program |= {"thinktwice": current["program"]["thinktwice"], "revisions": revisions}
        label = format_configuration_key(get_configuration_key(current))
        self._validate_unchanged(
            label, {**stored, "program": program}, current, ignored_key="asked"
        )


def redact_method(entry: MethodEntry) -> MethodEntry:
    """Return a copy of `entry` as it is stored: without credentials, and with fingerprints."""
    return cast(MethodEntry, redact_entry(dict(entry)))


def _list_secrets(entries: list[MethodEntry]) -> list[str]:
    return list_secrets(dict(entry) for entry in entries)


def _decode_row(line: bytes, question_count: int) -> Row:
    """Parse a line, and check the required keys. Other keys and the values are kept as stored."""
    row = json.loads(line)
    usage, evidence = row["spent"], row["evidence"]
    has_keys = row.keys() >= Row.__required_keys__ and set(usage) >= StoredUsage.__required_keys__
    if not (has_keys and isinstance(evidence, dict) and row["id"] in range(1, question_count + 1)):
        raise ValueError(f"A required key is missing, or `id` is not in 1..{question_count}.")
    return row
