"""Makes a checkpoint's tokenizer from its files, with the changes that transformers makes as it loads them."""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from export.checkpoint import read_json, read_optional_json
from runtime.bundle import TOKENIZER
from runtime.errors import DeltaportError
from runtime.text.vocabulary import BYTES

MERGES, TIKTOKEN = "merges.txt", "tiktoken.model"

# The rules that cut a text into words, before their bytes are merged.
_ENDINGS, _LEAD, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
QWEN2_RULE = "|".join([_ENDINGS, _LEAD + r"\p{L}+", r"\p{N}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])
QWEN35_RULE = "|".join([_ENDINGS, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDINGS}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDINGS}?"
KIMI_RULE = "|".join([r"[\p{Han}]+", _CASED, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", _SPACES])


def read_tokenizer(folder: Path, family: str, options: dict[str, Any], special: list[str]) -> Tokenizer:
    """`family` is the model_type, `options` tokenizer_config.json, and `special` the tokens that it names."""
    try:
        listed = _listed_tokens(folder, options, special)
        backend = _read_model(folder, family, options, listed)
        known = {token.content for token in backend.get_added_tokens_decoder().values()}
        replaces = "added_tokens_decoder" in options  # whose flags win over those in tokenizer.json
        backend.add_tokens([token for _, token in sorted(listed.items()) if replaces or token.content not in known])
        known |= {token.content for token in listed.values()}
        backend.add_special_tokens([token for token in special if token not in known])
    except DeltaportError, MemoryError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        subject = folder / TOKENIZER if (folder / TOKENIZER).exists() else f"the tokenizer in {folder}"
        raise DeltaportError(f"{subject} is damaged: {error}") from None
    return backend


def byte_tokenizer() -> Tokenizer:
    """A tokenizer whose tokens are the bytes of UTF-8."""
    return _byte_level(models.BPE(BYTES, []), rule=None)


def _listed_tokens(folder: Path, options: dict[str, Any], special: list[str]) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in options:
        return {int(index): AddedToken(**token) for index, token in options["added_tokens_decoder"].items()}
    older = read_optional_json(folder / "added_tokens.json")
    return {index: AddedToken(text, special=text in special) for text, index in older.items()}


def _read_model(folder: Path, family: str, options: dict[str, Any], listed: dict[int, AddedToken]) -> Tokenizer:
    kind = str(options.get("tokenizer_class")).removesuffix("Fast")
    qwen_rule = QWEN35_RULE if family.startswith("qwen3_5") else QWEN2_RULE
    if (folder / TOKENIZER).exists():
        # Saving through `Qwen2Tokenizer`, the class that Qwen3.5's own files name, writes Qwen2's rule.
        text = json.dumps(read_json(folder / TOKENIZER)).replace(json.dumps(QWEN2_RULE), json.dumps(qwen_rule))
        backend = Tokenizer.from_str(text)
        if kind == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
            _mark_spaces_as_llama(backend, options)
        return backend
    if (folder / MERGES).exists() and (family.startswith("qwen") or kind == "Qwen2Tokenizer"):
        backend = _byte_level(models.BPE.from_file(str(folder / "vocab.json"), str(folder / MERGES)), qwen_rule)
        backend.normalizer = normalizers.NFC()
        return backend
    if (folder / TIKTOKEN).exists() and family == "kimi_linear":
        backend = _byte_level(_read_ranks(folder / TIKTOKEN), KIMI_RULE)
        numbers = range(backend.get_vocab_size(), max(listed, default=0) + 1)
        backend.add_tokens([listed.get(n) or AddedToken(f"<|reserved_token_{n}|>", special=True) for n in numbers])
        return backend
    raise DeltaportError(f"{folder} has no {TOKENIZER}. transformers writes one with a tokenizer's save_pretrained")


def _mark_spaces_as_llama(backend: Tokenizer, options: dict[str, Any]) -> None:
    """Older files add a space after every control token, which transformers does only for a `legacy` tokenizer."""
    prefixed = options.get("add_prefix_space") is not False
    scheme = "never" if not prefixed else "always" if options.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)


def _read_ranks(file: Path) -> models.BPE:
    """Each line has a token in base 64, and its rank. Any two neighbours merge if they spell a token, lowest first."""
    letters = {byte: letter for letter, byte in BYTES.items()}
    lines = (line.split() for line in file.read_bytes().splitlines() if line)
    ranks = {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    return models.BPE(ranks, merges, ignore_merges=True)


def _byte_level(model: models.BPE, rule: str | None) -> Tokenizer:
    backend, cut = Tokenizer(model), [pre_tokenizers.Split(Regex(rule), "isolated")] if rule else []
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence([*cut, spell]), decoders.ByteLevel()
    return backend
