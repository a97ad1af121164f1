"""The text side of a checkpoint: its tokenizer, chat template, stop tokens and sampling defaults."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import tokenizers
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from runtime.bundle import TEMPLATE, TOKENIZER, ChatSettings
from runtime.errors import DeltaportError, describe
from runtime.text.messages import Message
from runtime.text.prompt import Tokenizer

TOKEN_VARIABLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

DEFAULT_SAMPLING = {"temperature": 1.0, "top_k": 50.0, "top_p": 1.0}
RECOMMENDED_SAMPLING = {
    # The start of a model_type: what its model cards recommend, and what differs in a reply that reasons.
    "qwen3_5": (
        {"temperature": 0.7, "top_k": 20.0, "top_p": 0.8, "presence_penalty": 1.5},
        {"temperature": 1.0, "top_p": 0.95},
    ),
}


class GenerationConfig(BaseModel):
    """What matters here of generation_config.json. A config.json may hold stop tokens under the same name."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)

    @classmethod
    def parse(cls, fields: dict[str, Any], file: Path) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise DeltaportError(f"{file} is not valid: {describe(error)}") from None

    @property
    def stop_tokens(self) -> list[int]:
        return [self.eos_token_id] if isinstance(self.eos_token_id, int) else self.eos_token_id or []

    @property
    def sampling(self) -> dict[str, float]:
        given = self.model_dump(exclude={"eos_token_id", "do_sample"}, exclude_none=True)
        if self.top_k == -1:  # vLLM's way to turn it off
            given["top_k"] = 0
        if self.do_sample is False:
            given["temperature"] = 0
        return given


@dataclass(frozen=True)
class ChatFiles:
    tokenizer: Tokenizer
    definition: str
    """The text of the bundle's tokenizer.json."""
    vocabulary: int
    """The number of real tokens, without the padding rows of the head."""
    settings: ChatSettings

    @classmethod
    def read(cls, folder: Path, config: dict[str, Any]) -> Self:
        """Reads a checkpoint folder whose config.json holds `config`, and tries its template on a short chat."""
        text_config = config.get("text_config") or config
        options = _read_json(folder / "tokenizer_config.json")
        backend = _read_tokenizer(folder, options, text_config.get("vocab_size"))
        named = _read_json(folder / "special_tokens_map.json") | {key: got for key, got in options.items() if got}
        special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name in TOKEN_VARIABLES
            if (token := named.get(name))
        }
        definition = backend.to_str()
        tokenizer = Tokenizer(definition, _read_template(folder, options), special_tokens)
        vocabulary = max(backend.get_vocab().values()) + 1
        vocabulary = min(vocabulary, text_config.get("vocab_size", vocabulary))

        generation_file = folder / "generation_config.json"
        generation = GenerationConfig.parse(_read_json(generation_file), generation_file)
        stops = {*generation.stop_tokens, *_end_of_turn(tokenizer, backend)}
        for level in (config, text_config):
            listed = {"eos_token_id": level.get("eos_token_id")}
            stops.update(GenerationConfig.parse(listed, folder / "config.json").stop_tokens)
        if (eos := backend.token_to_id(special_tokens.get("eos_token", ""))) is not None:
            stops.add(eos)

        family = str(config.get("model_type"))
        usual, thinking = next((row for key, row in RECOMMENDED_SAMPLING.items() if family.startswith(key)), ({}, {}))
        settings = ChatSettings(
            stop_tokens=tuple(sorted(token for token in stops if token < vocabulary)),
            special_tokens=special_tokens,
            sampling=DEFAULT_SAMPLING | usual | generation.sampling,
            thinking_sampling={name: value for name, value in thinking.items() if name not in generation.sampling},
        )
        return cls(tokenizer, definition, vocabulary, settings)

    @property
    def has_template(self) -> bool:
        return self.tokenizer.template is not None

    def write(self, bundle_folder: Path) -> None:
        (bundle_folder / TOKENIZER).write_bytes(self.definition.encode())
        if self.tokenizer.template:
            (bundle_folder / TEMPLATE).write_bytes(self.tokenizer.template.source.encode())


def byte_tokenizer() -> tokenizers.Tokenizer:
    """A tokenizer whose tokens are the bytes of UTF-8."""
    # `ByteLevel` spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 up.
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: byte for byte, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _read_tokenizer(folder: Path, options: dict[str, Any], vocab_size: int | None) -> tokenizers.Tokenizer:
    file = folder / TOKENIZER
    if not file.exists():
        if vocab_size == 256:
            return byte_tokenizer()
        raise DeltaportError(f"{folder} has no {TOKENIZER}. transformers writes one with a tokenizer's save_pretrained")
    definition = _read_json(file)
    try:
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition))
        # Some checkpoints list their newest control tokens only in tokenizer_config.json.
        for index, token in sorted(options.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
            if int(index) == backend.get_vocab_size():
                backend.add_tokens([tokenizers.AddedToken(**token)])
    except Exception as error:  # The library raises nothing narrower.
        raise DeltaportError(f"{file} is damaged: {error}") from None
    return backend


def _read_template(folder: Path, options: dict[str, Any]) -> str | None:
    if (file := folder / TEMPLATE).exists():
        try:
            return file.read_text("utf-8-sig")
        except UnicodeError:
            raise DeltaportError(f"{file} is not UTF-8 text. Save it as UTF-8") from None
    match options.get("chat_template") or _read_json(folder / "chat_template.json").get("chat_template"):
        case None:
            return None
        case str(template):
            return template
        case list(templates):
            for entry in templates:
                match entry:
                    case {"name": "default", "template": str(template)}:
                        return template
    raise DeltaportError(f'the chat_template in {folder} is neither text nor a list with a template named "default"')


def _end_of_turn(tokenizer: Tokenizer, backend: tokenizers.Tokenizer) -> Iterator[int]:
    """The special token with which the template closes a reply. Many configs list only the end of a document."""
    if not tokenizer.template:
        return
    question = Message(role="user", content="Hello")
    if not tokenizer.encode_chat([question]):
        raise DeltaportError("the chat template failed: it wrote nothing")
    tokens = tokenizer.encode_chat([question, Message(role="assistant", content="Hi")], add_generation_prompt=False)
    specials = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}
    for position, token in enumerate(tokens):
        if token in specials and tokenizer.decode(tokens[:position]).rstrip().endswith("Hi"):
            yield token


def _read_json(file: Path) -> dict[str, Any]:
    """Reads an optional file that holds one object."""
    if not file.exists():
        return {}
    content = file.read_bytes()
    if content.startswith(b"version https://git-lfs"):
        raise DeltaportError(f"{file} is a Git LFS pointer. Fetch the file with git lfs pull")
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise DeltaportError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise DeltaportError(f"{file} does not hold a JSON object")
    return fields
