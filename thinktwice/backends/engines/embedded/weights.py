"""Locate, download and convert the embedded model's weights."""

import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.core.thinking import mentions_tag

CHECKPOINT_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+\.gguf$")
_BIT_WIDTH = re.compile(r"(?<![a-z\d])(?:i?q|b?f)(\d+)")


@dataclass(frozen=True)
class Weights:
    path: Path
    sha256: str
    has_chat_template: bool
    template_can_think: bool = False


def fetch_weights(source: str) -> Weights:
    """Return the weights of `source`: a GGUF file, `owner/repo[:Q4_0]` or `owner/repo/file`."""
    path = Path(source).expanduser()
    if not path.is_file():
        if path.is_absolute() or source.startswith(".") or source.count("/") < 1:
            raise ConfigError(f"No file at {path}. Use local/<GGUF file> or local/<owner>/<repo>.")
        name = source.replace("/", "--").replace(":", "-").removesuffix(".gguf")
        path = _create_cached_file(f"{name}.gguf", lambda target: _download_weights(source, target))
    path = path.resolve()
    file_id = hashlib.sha256(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}".encode())
    get_metadata_file = partial(
        _create_cached_file, f"{file_id.hexdigest()[:32]}.2.json", partial(_write_metadata, path)
    )
    metadata_file = get_metadata_file()
    try:
        return Weights(path, **json.loads(metadata_file.read_text()))
    except ValueError, TypeError:  # a corrupt cache entry is a miss
        metadata_file.unlink(missing_ok=True)
        return Weights(path, **json.loads(get_metadata_file().read_text()))


def _create_cached_file(name: str, write_file: Callable[[Path], None]) -> Path:
    """Return the path of the cache file `name`, and create it atomically if it is missing."""
    from platformdirs import user_cache_path

    directory = Path(os.getenv("THINKTWICE_CACHE") or user_cache_path("thinktwice"))
    path = directory / name
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / f"{name}.lock"):
            if not path.exists():
                partial_path = directory / f"{name}.unfinished"
                partial_path.unlink(missing_ok=True)
                write_file(partial_path)
                partial_path.replace(path)
    return path


def _download_weights(source: str, target: Path) -> None:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url

    from thinktwice.backends.engines.embedded.convert import (
        QUANTIZATIONS,
        convert_checkpoint,
        validate_convertible,
    )

    source, _, quantization = source.partition(":")
    owner, name, *file_in_repo = source.split("/", 2)
    repo = f"{owner}/{name}"
    try:
        repo_files = file_in_repo or HfApi().list_repo_files(repo)
        gguf_files = _select_gguf_file(repo, repo_files, quantization)
        files = gguf_files or [
            file for file in repo_files if file.endswith(".safetensors") and "/" not in file
        ]
        if not files:
            raise ConfigError(f"{repo} holds no GGUF or safetensors weights. Name another repo.")
        if not gguf_files:
            quantization = quantization.upper() or QUANTIZATIONS[0]
            validate_option(f"The quantization of {repo}", quantization, QUANTIZATIONS)
            config, *_ = (Path(hf_hub_download(repo, file)) for file in CHECKPOINT_FILES)
            validate_convertible(config.parent, repo)
            if "chat_template.jinja" in repo_files:
                hf_hub_download(repo, "chat_template.jinja")
        size = sum(get_hf_file_metadata(hf_hub_url(repo, file)).size or 0 for file in files)
        print(f"Downloading {repo} ({size / 1e9:.2f} GB), once.", file=sys.stderr)
        paths = [Path(hf_hub_download(repo, file)) for file in files]
    except ConfigError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f"Cannot download {repo}: {cause} Check the name and the network, and run again."
        ) from error
    if gguf_files:
        shutil.copyfile(paths[0], target)
    else:
        print(f"Converting it to {quantization} GGUF, once.", file=sys.stderr)
        convert_checkpoint(paths, target, quantization)


def _select_gguf_file(repo: str, repo_files: list[str], quantization: str) -> list[str]:
    """Return a list of the best GGUF file, which is empty if `repo_files` has none."""
    files = [file for file in repo_files if file.endswith(".gguf") and "mmproj" not in file.lower()]
    matches = [file for file in files if quantization.lower() in file.lower()]
    if files and not matches:
        raise ConfigError(f"{repo} has no {quantization} file. It has {', '.join(files)}.")
    files = sorted(matches, key=_rank_gguf_file)
    if files and _SHARD_SUFFIX.search(files[0]):
        single_files = ", ".join(file for file in files if not _SHARD_SUFFIX.search(file))
        alternative = f" Or name one of these, as local/{repo}/FILE: {single_files}."
        raise ConfigError(
            f"The best weights in {repo} are split into shards, starting with {files[0]}. Download "
            "them, join them with `llama-gguf-split --merge`, and use local/FILE.gguf."
            + (alternative if single_files else "")
        )
    return files[:1]


def _rank_gguf_file(file: str) -> tuple[Any, ...]:
    """Prefer Q8_0, then Q4_K_M, then the bit width that is nearest to 8, then a single file."""
    name = file.lower()
    bit_widths = [int(width) for width in _BIT_WIDTH.findall(name)] or [16]
    is_sharded = bool(_SHARD_SUFFIX.search(name))
    return "q8_0" not in name, "q4_k_m" not in name, abs(bit_widths[-1] - 8), is_sharded, name


def _write_metadata(path: Path, target: Path) -> None:
    import gguf

    try:
        field = gguf.GGUFReader(path).get_field("tokenizer.chat_template")
    except (ValueError, IndexError) as error:
        raise ConfigError(f"{path} is not a complete GGUF file. Download it again.") from error
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    can_think = field is not None and mentions_tag(field.contents())
    metadata = {"has_chat_template": field is not None, "template_can_think": can_think}
    target.write_text(json.dumps({"sha256": sha256, **metadata}))
