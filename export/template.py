"""Finds a checkpoint's chat template, and makes it the one template that a bundle holds."""

import json
from pathlib import Path
from typing import Any

from export.checkpoint import read_optional_json
from runtime.bundle import TEMPLATE
from runtime.errors import DeltaportError


def read_template(folder: Path, options: dict[str, Any]) -> str | None:
    """`options` is tokenizer_config.json."""
    if not (templates := _in_files(folder) or _in_json(folder, options)):
        return None
    if not isinstance(template := templates.get("default"), str):
        raise DeltaportError(
            f'the chat_template in {folder} is neither text nor a list with a template named "default"'
        )
    if isinstance(with_tools := templates.get("tool_use"), str):
        # Jinja drops the last line end of a whole template. The plus signs keep all other white space.
        with_tools, template = with_tools.removesuffix("\n"), template.removesuffix("\n")
        template = "{% if tools +%}" + with_tools + "{%+ else +%}" + template + "{%+ endif %}"
    return template


def _in_files(folder: Path) -> dict[str, str]:
    files = {"default": folder / TEMPLATE, "tool_use": folder / "additional_chat_templates" / "tool_use.jinja"}
    return {name: _read_text(file) for name, file in files.items() if file.exists()}


def _in_json(folder: Path, options: dict[str, Any]) -> dict[str, Any]:
    match options.get("chat_template") or read_optional_json(folder / "chat_template.json").get("chat_template"):
        case None:
            return {}
        case dict(templates):
            return templates
        case list(entries) if all(isinstance(entry, dict) for entry in entries):
            return {str(entry.get("name")): entry.get("template") for entry in entries}
        case template:
            return {"default": template}


def _read_text(file: Path) -> str:
    try:
        return file.read_text(json.detect_encoding(file.read_bytes()))
    except UnicodeError:
        raise DeltaportError(f"{file} is not UTF-8 text. Save it as UTF-8") from None
