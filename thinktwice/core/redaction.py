"""Remove secrets from settings, URLs and errors before they are stored or printed.

Any setting of a model could be a secret. Those on the allow-list are kept. Credentials are removed,
so that rotating one changes nothing. Every other value is replaced by a fingerprint, which reveals
a change but not the value.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

_SAMPLING_SETTINGS = """temperature top_p top_k min_p typical_p seed n best_of stop stop_token_ids
max_tokens max_completion_tokens max_output_tokens min_tokens ignore_eos frequency_penalty
presence_penalty repetition_penalty repeat_penalty logprobs top_logprobs num_ctx reasoning_effort
verbosity think enable_thinking thinking_budget service_tier"""
# None marks a setting that is kept, and a dict one whose fields are checked individually.
_ALLOWED_REQUEST_FIELDS: dict[str, Any] = {
    **dict.fromkeys(_SAMPLING_SETTINGS.split()),
    "thinking": dict.fromkeys(["type", "budget_tokens"]),
    "reasoning": dict.fromkeys(["effort", "summary", "enabled", "max_tokens"]),
    "chat_template_kwargs": dict.fromkeys(
        ["enable_thinking", "thinking", "thinking_budget", "reasoning_effort"]
    ),
}
_ALLOWED_SETTINGS = {**_ALLOWED_REQUEST_FIELDS, "extra_body": _ALLOWED_REQUEST_FIELDS}

# Only add to this. Stored runs lack the names that it matched, and would no longer resume.
_CREDENTIAL_NAME = re.compile(
    r"""(.* ([\W_] | (?-i:(?<=[a-z\d])(?=[A-Z]))))?     # the last word of a_b, a-b or aB
    ( (api|access|auth|secret)? (key|key[-_]?id|token) | api[-_]?keys | secret | password | passwd
    | passphrase | credentials? | headers | authorization | auth | bearer | cookies? | jwt )""",
    re.VERBOSE | re.IGNORECASE,
)
_FINGERPRINT = re.compile(r"fingerprint:[0-9a-f]{32}")
MIN_SECRET_LENGTH = 6  # Shorter text would also match ordinary words in an error.


def redact_entry(entry: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of an `entry` of run.json with redacted settings. This is idempotent."""
    entry = json.loads(json.dumps(entry, default=str))
    for lm in _list_lms(entry):
        lm["settings"] = redact_settings(lm["settings"])
    return entry


def redact_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` without credentials, and with fingerprints for unlisted values."""
    json_settings = json.loads(json.dumps(settings, default=str))
    return _apply_allow_list(remove_credentials(json_settings), _ALLOWED_SETTINGS)


def get_safe_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return only those of `settings` that `redact_settings` leaves without a fingerprint."""
    retained = redact_settings(settings)
    return {
        name: retained[name]
        for name in retained
        if not _FINGERPRINT.search(json.dumps(retained[name]))
    }


def remove_credentials(value: Any) -> Any:
    """Return a copy of `value` without the dict keys that name a credential, at any depth."""
    if isinstance(value, list | tuple):
        return [remove_credentials(item) for item in value]
    if not isinstance(value, dict):
        return value
    retained = (name for name in value if not _CREDENTIAL_NAME.fullmatch(str(name)))
    return {name: remove_credentials(value[name]) for name in retained}


def redact_exception(error: BaseException | None, api_key: Any, settings: dict[str, Any]) -> None:
    """Replace `api_key` and the credentials in `settings`, in `error` and its causes, in place.

    Some servers quote the key in their errors, which are printed and stored.
    """
    credentials = _list_removed_strings(settings, remove_credentials(settings))
    # The last word of a header's value is the token after a scheme such as "Bearer".
    candidates = [api_key, *(credential.rpartition(" ")[2] for credential in credentials)]
    secrets = _sort_secrets(text.strip() for text in candidates if isinstance(text, str))
    while error is not None:
        error.args = tuple(_replace_secrets(arg, secrets, "[key]") for arg in error.args)
        if "message" in vars(error):
            vars(error)["message"] = _replace_secrets(vars(error)["message"], secrets, "[key]")
        error = error.__cause__ or error.__context__


@lru_cache(maxsize=256)
@lru_cache(maxsize=256)
def strip_url_credentials(url: str) -> str:
    """Return `url` without its user name, password, query and trailing slash."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def redact_urls(value: Any) -> Any:
    """Return a copy of `value` with `strip_url_credentials` applied to each URL, at any depth."""
    if isinstance(value, dict):
        return {name: redact_urls(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_urls(item) for item in value]
    is_url = isinstance(value, str) and value.startswith(("http://", "https://"))
    return strip_url_credentials(value) if is_url else value


def compute_fingerprint(name: str, value: Any) -> str:
    """Hash `value`, salted with `name`. The hash is slow, to resist brute-force attacks."""
    if is_fingerprint(value):
        return value
    return _compute_slow_hash(name, json.dumps(value, sort_keys=True).encode())


@lru_cache(maxsize=256)
def _compute_slow_hash(name: str, text: bytes) -> str:
    return f"fingerprint:{hashlib.pbkdf2_hmac('sha256', text, name.encode(), 100_000, 16).hex()}"


def is_fingerprint(value: Any) -> bool:
    return isinstance(value, str) and bool(_FINGERPRINT.fullmatch(value))


def list_secrets(entries: Iterable[dict[str, Any]]) -> list[str]:
    """List the strings that `redact_entry` removes from `entries`, longest first."""
    secrets: set[str] = set()
    for entry in entries:
        for text in _list_removed_strings(entry, redact_entry(entry)):
            secrets |= {text, text.removeprefix("Bearer ").removeprefix("Basic ")}
    return _sort_secrets(secrets)


def redact_errors(value: Any, secrets: list[str], name: str = "") -> Any:
    """Return a copy of `value` with `secrets` replaced in each field called "error".

    A server may quote the request in an error. `name` is the field that contains `value`.
    """
    if not secrets:
        return value
    if isinstance(value, dict):
        return {field: redact_errors(item, secrets, field) for field, item in value.items()}
    if isinstance(value, list):
        return [redact_errors(item, secrets, name) for item in value]
    return _replace_secrets(value, secrets, "[hidden]") if name == "error" else value


def _replace_secrets(value: Any, secrets: list[str], placeholder: str) -> Any:
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, placeholder)
    return value


def _sort_secrets(texts: Iterable[str]) -> list[str]:
    """Sort longest first, so that replacing a substring cannot leave part of a longer secret."""
    return sorted((text for text in texts if len(text) >= MIN_SECRET_LENGTH), key=len, reverse=True)


def _list_removed_strings(original: Any, redacted: Any) -> list[str]:
    return list(set(_iterate_strings(original)) - set(_iterate_strings(redacted)))


def _list_lms(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """List the entry's model, and those that its program contains."""
    return [entry["lm"], *entry["program"].get("lms", ())]


def _apply_allow_list(settings: dict[str, Any], allowed: dict[str, Any]) -> dict[str, Any]:
    retained = {}
    for name, value in settings.items():
        if isinstance(value, dict) and allowed.get(name):
            value = _apply_allow_list(value, allowed[name])
        elif value not in ({}, None) and not (
            name in allowed and _has_allowed_type(value, allowed[name])
        ):
            value = compute_fingerprint(name, value)
        if value != {}:  # It may have held only a credential.
            retained[name] = value
    return retained


def _has_allowed_type(value: Any, fields: dict[str, Any] | None) -> bool:
    """Return whether the value of an allowed setting has the type for which it is allowed."""
    if fields:
        return isinstance(value, bool)
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, dict | list) for item in items)


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
