"""Where a checkpoint comes from, for the card of a bundle that is shared."""

from huggingface_hub import ModelCard
from pydantic import JsonValue
from yaml import YAMLError

from export.checkpoint import Checkpoint, repository_of
from runtime.hub import CARD

LICENCE = ("license", "license_name", "license_link")


def origin(checkpoint: Checkpoint) -> dict[str, JsonValue]:
    """In the words of the hub's model cards. An adapter without a licence has that of its base."""
    folders, found = [checkpoint.folder, *filter(None, [checkpoint.adapter])], dict[str, JsonValue]()
    for card in (folder / CARD for folder in folders):
        try:
            fields = ModelCard(card.read_text("utf-8-sig"), ignore_metadata_errors=True).data.to_dict()
        except OSError, ValueError, YAMLError:  # a model needs no card
            continue
        found = {key: fields[key] for key in LICENCE if isinstance(fields.get(key), str)} or found
    if name := repository_of(checkpoint.place):
        return found | {"base_model": name, "base_model_relation": "quantized"}
    if name := repository_of(checkpoint.folder):
        return found | {"base_model": name, "base_model_relation": "finetune"}
    return found
