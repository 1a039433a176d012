"""Convert a SmolLM2 or SmolLM3 checkpoint to a quantized GGUF file for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (registers bfloat16 with numpy)
import numpy as np
from safetensors import safe_open

from thinktwice.core.errors import ConfigError

TOKENIZER_NAMES = {("llama", 49152): "smollm", ("smollm3", 128256): "smaug-bpe"}
"""llama.cpp's name for the tokenizer of each model type and size of vocabulary."""
QUANTIZATIONS = ("Q8_0", "Q5_0", "Q4_0")
"""The formats that both the `gguf` package and llama.cpp's fast kernels support."""


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8"))


def validate_convertible(directory: Path, repo: str) -> None:
    # Another family would load, but generate invalid text with the wrong tokenizer.
    config = _read_json(directory / "config.json")
    if (config.get("model_type"), config.get("vocab_size")) not in TOKENIZER_NAMES:
        raise ConfigError(
            f"{repo} has model_type={config.get('model_type')!r}, but only SmolLM checkpoints are "
            "converted. Use a GGUF repo of that model."
        )


def convert_checkpoint(shards: list[Path], target: Path, quantization: str) -> None:
    directory = shards[0].parent
    config = _read_json(directory / "config.json")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, config["model_type"])
    _add_hyperparameters(writer, config)
    _add_tokenizer(writer, directory, TOKENIZER_NAMES[config["model_type"], config["vocab_size"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in shards:
        with safe_open(shard, "numpy") as tensors:
            for key in tensors.offset_keys():
                weight = tensors.get_tensor(key).astype(np.float32)
                if head_count := heads.get(key.split(".")[-2]):
                    weight = _pair_rotary_halves(weight, head_count)
                name = str(names.get_name(key, try_suffixes=(".weight",)))
                if weight.ndim == 1:
                    writer.add_tensor(name, weight)
                else:
                    # The embeddings also produce the logits, so they keep 8 bits.
                    is_embedding = name in ("token_embd.weight", "output.weight")
                    dtype = gguf.GGMLQuantizationType["Q8_0" if is_embedding else quantization]
                    writer.add_tensor(name, gguf.quantize(weight, dtype), raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _pair_rotary_halves(weight: np.ndarray, heads: int) -> np.ndarray:
    rows, columns = weight.shape
    return weight.reshape(heads, 2, -1, columns).swapaxes(1, 2).reshape(rows, columns)


def _add_hyperparameters(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer: gguf.GGUFWriter, directory: Path, tokenizer_name: str) -> None:
    tokenizer = _read_json(directory / "tokenizer.json")
    added_tokens = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added_tokens.items()}
    tokens = sorted(ids, key=ids.get)
    # Control tokens are omitted from a reply, and <think> must not be.
    type_by_special = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}
    token_types = [
        type_by_special[added_tokens[token]["special"]]
        if token in added_tokens
        else gguf.TokenType.NORMAL
        for token in tokens
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(tokenizer_name)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    gguf.SpecialVocab(directory, load_merges=True).add_to_gguf(writer)
    writer.add_add_bos_token(False)
