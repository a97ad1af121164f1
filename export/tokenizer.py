"""The text side of a checkpoint: its tokenizer, chat template, stop tokens and sampling defaults."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tokenizers

from export.checkpoint import CONFIG, read_json, read_optional_json
from export.sampling import GenerationConfig
from export.template import read_template
from export.vocabulary import MERGES, TIKTOKEN, byte_tokenizer, read_tokenizer
from runtime.bundle import TEMPLATE, TOKENIZER, ChatSettings
from runtime.errors import DeltaportError
from runtime.text.messages import Message
from runtime.text.prompt import Tokenizer

LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


@dataclass(frozen=True)
class ChatFiles:
    tokenizer: Tokenizer
    definition: str
    """The text of the bundle's tokenizer.json."""
    vocabulary: int
    """The number of real tokens, without the padding rows of the head."""
    settings: ChatSettings

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any], adapter: Path | None = None) -> Self:
        """Reads a checkpoint folder whose config.json holds `config`, and tries its template on a short chat.

        Whatever of these the folder of an `adapter` holds comes first.
        """
        text_config, base = config.get("text_config") or config, folder

        def holding(*names: str) -> Path:
            return adapter if adapter and any((adapter / name).exists() for name in names) else base

        folder = holding(TOKENIZER, MERGES, TIKTOKEN)
        options = _read_options(folder)
        special_tokens, unnamed = _special_tokens(options)
        rows = text_config.get("vocab_size")
        if rows == 256 and not (folder / TOKENIZER).exists():
            backend = byte_tokenizer()
        else:
            backend = read_tokenizer(
                folder, str(config.get("model_type")), options, [*special_tokens.values(), *unnamed]
            )
        definition = backend.to_str()
        templates = (read_template(each, _read_options(each)) for each in (adapter, base) if each)
        tokenizer = Tokenizer(definition, next((each for each in templates if each is not None), None), special_tokens)
        # A token that was added without a row, as one for padding often is, does no harm until a text holds it.
        vocabulary = max(backend.get_vocab().values(), default=0) + 1
        vocabulary = min(vocabulary, rows or vocabulary)
        require_rows(backend.get_vocab(with_added_tokens=False).values(), vocabulary, tokenizer)

        generation = _read_generation(holding("generation_config.json"), config)
        stops = {*generation.stop_tokens, *_end_of_turn(tokenizer, backend, vocabulary)}
        for level in (config, text_config):
            listed = {"eos_token_id": level.get("eos_token_id")}
            stops.update(GenerationConfig.parse(listed, base / CONFIG).stop_tokens)
        if (eos := backend.token_to_id(special_tokens.get("eos_token", ""))) is not None:
            stops.add(eos)

        usual, thinking = generation.sampling(config)
        settings = ChatSettings(
            stop_tokens=tuple(sorted(token for token in stops if token < vocabulary)),
            special_tokens=special_tokens,
            sampling=usual,
            thinking_sampling=thinking,
        )
        return cls(tokenizer, definition, vocabulary, settings)

    @property
    def has_template(self) -> bool:
        return self.tokenizer.template is not None

    def write(self, bundle_folder: Path) -> None:
        (bundle_folder / TOKENIZER).write_bytes(self.definition.encode())
        if self.tokenizer.template:
            (bundle_folder / TEMPLATE).write_bytes(self.tokenizer.template.source.encode())


def require_rows(tokens: Iterable[int], vocabulary: int, tokenizer: Tokenizer) -> None:
    if (last := max(tokens, default=0)) >= vocabulary:
        raise DeltaportError(
            f"the tokenizer does not fit the model: it gives {tokenizer.decode([last])!r} the number {last:,}, "
            f"and vocab_size is {vocabulary:,}"
        )


def _read_options(folder: Path) -> dict[str, Any]:
    """As in transformers, special_tokens_map.json wins over a tokenizer_config.json that lists no added tokens."""
    options = read_optional_json(folder / "tokenizer_config.json")
    named = read_optional_json(folder / "special_tokens_map.json")
    implied = LLAMA_TOKENS if str(options.get("tokenizer_class")).startswith("LlamaTokenizer") else {}
    return implied | (named | options if "added_tokens_decoder" in options else options | named)


def _special_tokens(options: dict[str, Any]) -> tuple[dict[str, str], list[str]]:
    """Those that a template may name, such as `bos_token`, and the others."""

    def spelling(token: Any) -> Any:
        return token.get("content") if isinstance(token, dict) else token

    extra = options.get("extra_special_tokens")
    named = {name: spelling(token) for name, token in (options | (extra if isinstance(extra, dict) else {})).items()}
    unnamed = extra if extra and isinstance(extra, list) else options.get("additional_special_tokens")
    return (
        {name: token for name, token in named.items() if name.endswith("_token") and token and isinstance(token, str)},
        [spelling(token) for token in unnamed] if isinstance(unnamed, list) else [],
    )


def _read_generation(folder: Path, config: dict[str, Any]) -> GenerationConfig:
    if (file := folder / "generation_config.json").exists():
        return GenerationConfig.parse(read_json(file), file)
    outer = {key: value for key, value in config.items() if value is not None}
    return GenerationConfig.parse((config.get("text_config") or {}) | outer, folder / CONFIG)


def _end_of_turn(tokenizer: Tokenizer, backend: tokenizers.Tokenizer, vocabulary: int) -> Iterator[int]:
    """The special token with which the template closes a reply. Many configs list only the end of a document."""
    if not tokenizer.template:
        return
    question = Message(role="user", content="Hello")
    if not tokenizer.encode_chat([question]):
        raise DeltaportError("the chat template failed: it wrote nothing")
    tokens = tokenizer.encode_chat([question, Message(role="assistant", content="Hi")], add_generation_prompt=False)
    require_rows(tokens, vocabulary, tokenizer)
    specials = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}
    for position, token in enumerate(tokens):
        if token in specials and tokenizer.decode(tokens[:position]).rstrip().endswith("Hi"):
            yield token
