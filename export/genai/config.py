"""Tells onnxruntime-genai about a model: its shape, its tokens and how to sample it."""

import json
import logging
from pathlib import Path
from typing import Any

from export.checkpoint import CONFIG
from export.config import AttentionConfig
from export.definition import Definition
from export.genai import ports
from export.genai.folder import GENAI_CONFIG, GRAPH, TOKENIZER_CONFIG
from export.tokenizer import ChatFiles
from runtime.errors import DeltaportError

log = logging.getLogger(__name__)

TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_text": "qwen3_5_text",
}
"""genai's name for each `model_type` that has this format."""
DEFAULT_LENGTH = 4096
"""genai allocates caches for all of `max_length` at once, which for a model's whole context takes gigabytes."""
CHUNK = 256
"""The tokens of a prompt that genai reads at once. Each has a row of logits."""
SEARCH_OPTIONS = ("temperature", "top_k", "top_p", "repetition_penalty")


def require_family(config: dict[str, Any]) -> None:
    if (name := str(config.get("model_type"))) not in TYPES:
        raise DeltaportError(
            f"--format genai does not support model_type {name!r}, only {', '.join(TYPES)}. Build a bundle instead"
        )


def require_stop(chat: ChatFiles) -> None:
    if not chat.settings.stop_tokens:
        raise DeltaportError("--format genai needs a stop token. Set eos_token_id in the checkpoint's config.json")


def write_configs(definition: Definition[AttentionConfig], chat: ChatFiles, folder: Path) -> None:
    search = {
        "max_length": min(DEFAULT_LENGTH, definition.config.max_context),
        "past_present_share_buffer": True,
        "chunk_size": CHUNK,
        **_sampling(chat.settings.sampling),
    }
    model = {
        "type": TYPES[definition.architecture],
        "context_length": definition.config.max_context,
        **_tokens(chat),
        "decoder": _decoder(definition.config),
    }
    files = {
        GENAI_CONFIG: {"model": model, "search": search},
        TOKENIZER_CONFIG: {"tokenizer_class": "PreTrainedTokenizerFast", **chat.settings.special_tokens},
        CONFIG: definition.checkpoint.config,  # Olive's evaluators read it
    }
    for name, fields in files.items():
        (folder / name).write_bytes(json.dumps(fields, indent=2).encode() + b"\n")


def _decoder(config: AttentionConfig) -> dict[str, Any]:
    pasts = {memory: ports.past(memory) for memory in ports.MEMORIES}
    inputs = {f"past_{memory}_names": past for memory, past in pasts.items()}
    outputs = {f"present_{memory}_names": ports.present(past) for memory, past in pasts.items()}
    return {
        "filename": GRAPH,
        "session_options": {"provider_options": []},
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_hidden_layers,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.kv_heads,
        "head_size": config.head_size,
        "inputs": {"input_ids": ports.IDS, "attention_mask": ports.MASK, **inputs},
        "outputs": {"logits": ports.LOGITS, **outputs},
    }


def _tokens(chat: ChatFiles) -> dict[str, Any]:
    """genai requires a padding token, which a single sequence has no use for."""
    stops = chat.settings.stop_tokens
    tokens = {"vocab_size": chat.vocabulary, "eos_token_id": stops, "pad_token_id": stops[0]}
    if start := chat.settings.special_tokens.get("bos_token"):
        tokens["bos_token_id"] = chat.tokenizer.encode(start)[0]
    return tokens


def _sampling(values: dict[str, float]) -> dict[str, Any]:
    if lacking := [f"{name} {value:g}" for name, value in values.items() if value and name not in SEARCH_OPTIONS]:
        log.warning(f"genai has no option for this model's {' and '.join(lacking)}, and will sample without")
    options = {name: value for name, value in values.items() if name in SEARCH_OPTIONS}
    if not options["temperature"] or not options["top_p"]:
        options |= {"temperature": 1.0, "top_k": 1, "top_p": 1.0}
    return options | {"top_k": int(options["top_k"]), "do_sample": options["top_k"] != 1}
