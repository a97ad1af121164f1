"""Which fields of a body are read, which are passed over, and how the others are refused."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from runtime.server.errors import ApiError, shorten
from runtime.server.limits import at_most
from runtime.server.request import Json, Many

MAX_FIELDS = 200


class Fields(BaseModel):
    """A field that is not declared is refused, unless it is null or cannot change a reply."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    IDLE: ClassVar[set[str]] = set()
    """Fields that have no bearing on a reply."""
    NEUTRAL: ClassVar[Json] = {}
    """Values that ask for nothing. Many clients always send these."""

    @model_validator(mode="before")
    @classmethod
    def _pass_over(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"an object of options has {len(fields):,} fields, and the limit is {MAX_FIELDS}")
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.IDLE and value != cls.NEUTRAL.get(name)
        }


class Item(BaseModel):
    """An entry of a history or of a list of tools. Clients add bookkeeping of their own to these."""

    model_config = ConfigDict(frozen=True, extra="ignore")


def unsupported(what: str) -> PydanticCustomError:
    return PydanticCustomError("unsupported", "{what}", {"what": what})


def of_types(*kinds: str, default: str | None = None) -> BeforeValidator:
    """For a list whose entries have a `type`. It names all those that are not among `kinds`."""

    def check(entries: object) -> object:
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            return entries
        typed = [entry | {"type": entry.get("type") or default} for entry in entries]
        if others := sorted({str(entry["type"]) for entry in typed} - set(kinds)):
            raise unsupported(f"of type {', '.join(others)}")
        return typed

    return BeforeValidator(check)


def text_as(kind: str) -> BeforeValidator:
    """A string stands for a list of one part."""
    return BeforeValidator(lambda content: [{"type": kind, "text": content}] if isinstance(content, str) else content)


def _stop_strings(stop: Any) -> Any:
    strings = stop if isinstance(stop, list) else [stop]
    return [string for string in strings if string != ""]


Stop = Annotated[Many[Annotated[str, Field(max_length=256)]], at_most(16), BeforeValidator(_stop_strings)]


def refusal(error: ValidationError) -> ApiError:
    """Names every field that the server lacks, and then whatever else is wrong."""
    places, lacking, invalid = [], [], []
    for fault in error.errors(include_url=False, include_input=False):
        places.append(place := shorten(".".join(map(str, fault["loc"])), 100))
        if fault["type"] == "extra_forbidden":
            lacking.append(place)
        elif fault["type"] == "unsupported":
            lacking.append(f"{place} ({fault['msg']})")
        else:
            message = fault["msg"].removeprefix("Value error, ")
            invalid.append(f"{place}: {message}" if place else message)
    if not lacking:
        return ApiError(400, "; ".join(invalid), param=places[0] or None)
    message = "; ".join([f"this server does not support {', '.join(lacking)}", *invalid])
    return ApiError(400, message, "unsupported_parameter", places[0])
