"""Gets a validated object from any model: python samples/structured_output.py BUNDLE TEXT"""

import sys
from typing import Literal

from pydantic import BaseModel, Field

from runtime import Model


class Review(BaseModel, extra="forbid"):
    product: str = Field(max_length=40)
    mood: Literal["pleased", "neutral", "annoyed"]
    stars: int = Field(ge=1, le=5)


schema = {"type": "json_schema", "json_schema": {"name": "review", "schema": Review.model_json_schema()}}
question = f"Give the product, the writer's mood and 1 to 5 stars for this review, in JSON:\n\n{sys.argv[2]}"
with Model.load(sys.argv[1]) as model:
    answer = model.chat([{"role": "user", "content": question}], response_format=schema, temperature=0).read()
print(repr(Review.model_validate_json(answer.content)))
