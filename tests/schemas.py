"""Varied schemas, each with a question that it answers."""

STRING, WORD = {"type": "string"}, {"type": "string", "maxLength": 24}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def array(items, least=0, most=4):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def integer(least, most):
    return {"type": "integer", "minimum": least, "maximum": most}


def pattern(expression):
    return {"type": "string", "pattern": expression}


SCHEMAS = {
    "a person": record(name=STRING, age=integer(0, 120)),
    "a company and its address": record(name=WORD, address=record(city=WORD, place=record(street=WORD))),
    "a trip": {
        "$defs": {"Stop": record(city=WORD, nights=integer(1, 14))},
        **record(start={"$ref": "#/$defs/Stop"}, stops=array({"$ref": "#/$defs/Stop"}, 1, 3)),
    },
    "a small tree of folders": record(name=WORD, children=array({"$ref": "#"}, 0, 1)),
    "the mood of a review": record(mood={"enum": ["happy", "sad", "naïve", 'so "so"', 3, None]}),
    "a product's codes": record(code=pattern(r"^[A-Z]{3}-\d{4}$"), colour=pattern("^#[0-9a-f]{6}$")),
    "a measurement": record(
        share={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        celsius={"type": "number", "minimum": -40.5, "maximum": 60},
    ),
    "an order of eggs": record(eggs={"multipleOf": 6, **integer(6, 600)}, organic={"type": "boolean"}),
    "three fruits": array({"type": "string", "minLength": 3, "maxLength": 12}, 3, 3),
    "a place on a map": {"type": "array", "prefixItems": [WORD, integer(-90, 90)], "items": False, "minItems": 2},
    "a book": {**record(title=WORD, author=WORD, year=integer(1450, 2030)), "required": ["title"]},
    "a contact": record(phone={"type": ["string", "null"], "maxLength": 15}, age={"type": ["integer", "null"]}),
    "a pet": record(
        pet={"oneOf": [record(kind={"const": "cat"}, lives=integer(1, 9)), record(kind={"const": "dog"}, name=WORD)]}
    ),
    "a result or an error": {"anyOf": [record(result=integer(0, 999)), record(error=WORD)]},
    "an employee": {
        "allOf": [
            {"type": "object", "properties": {"name": WORD}, "required": ["name"], "maxProperties": 3},
            {"properties": {"level": integer(1, 5)}, "required": ["level"]},
        ]
    },
    "the scores of players": {"type": "object", "additionalProperties": integer(0, 99), "maxProperties": 3},
    "an appointment": record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    "a small matrix": array(array(integer(-9, 9), 2, 2), 2, 2),
    "some headers": {
        "type": "object",
        "patternProperties": {"^x-[a-z]{1,8}$": WORD},
        "additionalProperties": False,
        "maxProperties": 2,
    },
    "a city, in an older draft": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"名前": WORD},
        **record(名前={"$ref": "#/definitions/名前"}, pair={"type": "array", "items": [WORD, True], "maxItems": 1}),
    },
}
