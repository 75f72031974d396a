"""What the masks of a JSON Schema allow, judged by the jsonschema package."""

import datetime
import decimal
import enum
import itertools
import json
import math
import os
import re
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from tests.grammar.random_schemas import SchemaMaker

SEEDS = range(int(os.environ.get("CONCLAVE_SCHEMA_SEEDS", "80")))
DRAWS = 6
# The indices of CallDialect. The others write their arguments as one of these does.
DIALECTS = {"hermes": 0, "qwen3_coder": 1, "glm45": 2, "deepseek_v4": 7, "gemma4": 11}
FORMS = {"answer": {}, **{name: {"dialect": index} for name, index in DIALECTS.items()}}


def validator(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def faults(schema, reply, form):
    if "error" in reply:
        return [reply["error"]]
    checker = validator(schema)

    def fits(value):
        return checker.is_valid(value) and (form == "answer" or isinstance(value, dict))

    return [text for text in reply["values"] if not fits(json.loads(text))]


@pytest.mark.parametrize("form", FORMS)
def test_replies_fit_random_schemas(probe, form):
    accepted, finished, wrong = 0, 0, []
    for seed in SEEDS:
        schema = SchemaMaker(f"{form} {seed}").document(None if form == "answer" else "object")
        reply = probe(schema, count=DRAWS, seed=seed, **FORMS[form])
        if "refusal" in reply:
            assert "`" in reply["refusal"], f"no keyword is named for {json.dumps(schema)}"
            continue
        accepted += 1
        finished += len(reply.get("values", []))
        wrong += [(seed, text, json.dumps(schema)) for text in faults(schema, reply, form)[:1]]
    assert not wrong, f"{len(wrong)} schemas were broken: {min(wrong, key=lambda w: len(w[2]))}"
    # Nearly all the others contradict themselves.
    assert accepted > 0.6 * len(SEEDS)
    assert finished > 0.9 * DRAWS * accepted


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1)
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    name: str
    kind: Literal["dog"]
    weight: float = pydantic.Field(gt=0, le=99.5)


class Order(pydantic.BaseModel):
    id: uuid.UUID
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    title: str | None = pydantic.Field(None, max_length=200)
    link: pydantic.HttpUrl | None = None
    price: decimal.Decimal = pydantic.Field(0, max_digits=5, decimal_places=2)
    due: datetime.datetime | None = None
    colours: set[Colour] = set()
    place: tuple[int, str] = (0, "")
    count: int = pydantic.Field(5, gt=0, multiple_of=5)
    labels: dict[str, int] = {}
    extra: Any | None = None


ORDER = {
    "id": "123e4567-e89b-12d3-a456-426614174000",
    "pet": {"name": 'a "b"\n', "kind": "cat", "kittens": [{"name": "c", "kind": "cat"}]},
    "title": "x\\y " * 50,
    "link": "https://a.org/b%20c?d=1#e",
    "price": "123.45",
    "due": "2024-02-29T12:00:00Z",
    "colours": ["blue", "red"],
    "place": [1, "a"],
    "count": 1005,
    "labels": {"a b": 1},
    "extra": [{"a": None}],
}
SAFE_INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
EMAIL = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
# In the manner of Zod: draft 7, patterns beside formats, and references to any part.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "from": {"type": "string", "format": "email", "pattern": EMAIL, "maxLength": 254},
        "to": {"$ref": "#/properties/from"},
        "pair": {"type": "array", "items": [SAFE_INTEGER, {"type": "null"}]},
        "note": {"anyOf": [{"not": {}}, {"type": "string"}]},
        "env": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {}},
    },
    "required": ["from"],
    "additionalProperties": False,
}


def requiring(**properties):
    return {"properties": properties, "required": list(properties)}


def tagged(count):
    return [{"type": "object", **requiring(n={}, t={"const": tag})} for tag in range(count)]


def conditions(count):
    return [
        {"if": requiring(t={"const": n}), "then": requiring(n={"const": n})} for n in range(count)
    ]


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node", "required": ["n"]}}}
# Each schema, with values that it must allow. jsonschema says which, and the others it must not.
EXAMPLES = {
    "pydantic": (
        Order.model_json_schema(),
        [ORDER, {**ORDER, "colours": ["red", "red"]}, {**ORDER, "price": "1.234"}],
    ),
    "zod": (
        ZOD,
        [
            {"from": "a.b@c.org", "to": "d@e.io", "pair": [-5, None], "note": "", "env": {"a": 1}},
            {"from": "a..b@c.org"},
        ],
    ),
    "siblings of oneOf": (
        {**requiring(id={}), "oneOf": tagged(40)},
        [{"id": 1, "n": 2, "t": 39}, {"n": 2, "t": 39}],
    ),
    "one of two names": (
        {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}],
    ),
    "overlapping members": (
        requiring(a={"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 3}]}),
        [{"a": 4}, {"a": 2.5}, {"a": 2}, {"a": 4.5}],
    ),
    "allOf": (
        {"allOf": [requiring(a={"minimum": 1}), requiring(b={}, a={"maximum": 5})]},
        [{"a": 5, "b": 0}, {"a": 6, "b": 0}, {"a": 5}],
    ),
    "recursion with siblings": (
        {"$ref": "#/$defs/node", "$defs": {"node": NODE}},
        [{"next": {"next": {"n": 1}, "n": 2}}, {"next": {"next": {}, "n": 2}}],
    ),
    "patternProperties": (
        {
            "properties": {"a": {"type": "integer"}},
            "patternProperties": {"^a": {"minimum": 50}, "b": {"maximum": 60}},
        },
        [{"a": 50, "ab": 60, "cb": 1}, {"a": 42}, {"ab": 61}, {"ab": 1}],
    ),
    "enum beside bounds": (
        requiring(a={"type": "string", "enum": ["x", "xyz", 1], "maxLength": 2}),
        [{"a": "x"}, {"a": "xyz"}, {"a": 1}],
    ),
    "many items": (
        requiring(a={"items": {"type": "string"}, "maxItems": 140}),
        [{"a": ["b\n"] * count} for count in (0, 140, 141)],
    ),
    "integer": (requiring(a={"type": "integer"}), [{"a": -(2**127)}, {"a": 0.5}]),
    "times and measures": (
        requiring(a={"type": "number", "minimum": 0}),
        [
            {"a": each}
            for each in (1735689600123, 1735689600.125, 2e9, 0.1 + 0.2, 6e23, 1e-7, -1e-7)
        ],
    ),
    "a rate": (
        requiring(a={"type": "number", "minimum": 1e-9, "maximum": 1}),
        [{"a": each} for each in (1e-5, 1e-8, 1.0, 1e-10, 1.5)],
    ),
    "listed numbers": (requiring(a={"enum": [1.0, 1.5]}), [{"a": each} for each in (1, 1.0, 2.0)]),
    "dictionaries": (
        requiring(a={"type": "object", "properties": {}}, b={"type": "object", "minProperties": 2}),
        [{"a": {"x": 1}, "b": b} for b in ({"x": 1, "y": 2}, {"x": 1})],
    ),
    "a set of many choices": (
        requiring(a={"uniqueItems": True, "items": {"enum": list(range(12))}}),
        [{"a": each} for each in ([9, 2], [9, 2, 9], [12])],
    ),
    "a long run of some characters": (
        requiring(a={"pattern": "^[^<>]{2,400}$"}, b={"pattern": "^[a-f]+$", "minLength": 40}),
        [
            {"a": a, "b": "b" * b}
            for a, b in (('"\n' * 200, 40), ("a" * 401, 40), ("a", 40), ("a<", 40), ("aa", 39))
        ],
    ),
    "at most some words": (
        requiring(a={"pattern": r"^(\w+ ?){1,60}$"}),
        [{"a": "a " * count} for count in (1, 60, 61)],
    ),
    "international formats": (
        requiring(a={"format": "idn-email", "type": "string"}),
        [{"a": "zoe@example.org"}, {"a": "zoe"}],
    ),
    "conditions": (
        {**requiring(t={"type": "integer"}), "allOf": conditions(20)},
        [{"t": 7, "n": 7}, {"t": 20}, {"t": 7, "n": 8}, {"t": 7}],
    ),
    "names like annotations": (
        requiring(a=requiring(title={"type": "null"}), b=requiring(title={"type": "boolean"})),
        [{"a": {"title": None}, "b": {"title": each}} for each in (True, None)],
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_ordinary_values_are_allowed_and_wrong_ones_are_not(probe, name):
    schema, values = EXAMPLES[name]
    expected = [validator(schema).is_valid(value) for value in values]
    assert set(expected) == {True, False}
    for indent in (None, 2):
        reply = probe(schema, texts=[json.dumps(value, indent=indent) for value in values])
        assert reply.get("allowed") == expected, reply


@pytest.mark.parametrize("form", FORMS)
def test_replies_fit_ordinary_schemas(probe, form):
    for name, (schema, _) in EXAMPLES.items():
        reply = probe(schema, count=4, **FORMS[form])
        assert reply.get("values"), (name, reply)
        assert faults(schema, reply, form) == [], name


def test_a_tagged_string_is_never_what_the_parser_would_take_for_another_type(probe):
    schema = requiring(a={"type": ["string", "integer"], "minimum": 20})
    call = "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>"
    texts = [call.format(text) for text in ("21", "12 a", "<b>\n</b>", "12", " 12")]
    reply = probe(schema, dialect=DIALECTS["glm45"], texts=texts)
    assert reply["allowed"] == [True, True, True, False, False]


def test_a_tagged_string_may_look_like_a_number_if_it_can_be_nothing_else(probe):
    text = {"type": "string"}
    call = "<tool_call>f\n<arg_key>zip</arg_key>\n<arg_value>12345</arg_value>\n</tool_call>"
    for schema in ({"additionalProperties": text}, {"if": {}, "then": requiring(zip=text)}):
        assert probe(schema, dialect=DIALECTS["glm45"], texts=[call])["allowed"] == [True]


@pytest.mark.parametrize("limit", [5, 300])
def test_a_tagged_string_keeps_its_own_spaces_and_its_length(probe, limit):
    schema = requiring(a={"type": "string", "minLength": 3, "maxLength": limit})
    call = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"
    values = [" é\n", "é" * limit, "é" * (limit + 1), "é "]
    reply = probe(schema, dialect=DIALECTS["qwen3_coder"], texts=[call.format(v) for v in values])
    assert reply["allowed"] == [True, True, False, False]


def test_formats_tell_members_apart_only_for_a_tool_that_is_not_strict(probe):
    schema = requiring(a={"oneOf": [{"format": "date"}, {"format": "uuid"}], "type": "string"})
    assert "`oneOf`" in probe(schema, dialect=DIALECTS["hermes"])["refusal"]
    calls = [
        {"name": "f", "arguments": {"a": a}} for a in ("2024-02-29", ORDER["id"], "2023-02-29")
    ]
    texts = [f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls]
    reply = probe(schema, dialect=DIALECTS["hermes"], strict=False, texts=texts)
    assert reply["allowed"] == [True, True, False]


def test_a_decimal_multiple_is_kept_for_a_tool_that_is_not_strict(probe):
    schema = requiring(a={"type": "number", "multipleOf": 0.05})
    values = probe(schema, dialect=DIALECTS["hermes"], strict=False, count=20)["values"]
    numbers = [json.loads(text, parse_float=decimal.Decimal)["a"] for text in values]
    assert len(numbers) == 20
    assert all(number * 20 == int(number * 20) for number in numbers)


BOUNDS = [0, -0.5, 0.1, 1, -7, 99.95, 1e-7, 2**53 + 1, 2**64 - 1]


@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_numbers_are_allowed_right_up_to_a_bound(probe, keyword):
    for bound in BOUNDS:
        schema = {"type": "number", keyword: bound}
        near = [math.nextafter(bound, side) for side in (-math.inf, math.inf)]
        numbers = [bound, -bound, bound * 10, int(bound) - 1, int(bound) + 1, *near]
        texts = [f"{decimal.Decimal(repr(number)):f}" for number in numbers]
        texts = [text for text in texts if len(text.partition(".")[2]) <= 20]
        reply = probe(schema, texts=texts, count=DRAWS)
        assert reply["allowed"] == [validator(schema).is_valid(json.loads(each)) for each in texts]
        assert faults(schema, reply, "answer") == []


def test_a_number_cannot_begin_out_of_range(probe):
    reply = probe({"minimum": 0, "maximum": 1}, texts=["0.85", "8.5e-1"])
    assert reply["allowed"] == [True, False]


def test_an_integer_under_a_large_divisor_has_an_end(probe):
    texts = ["97" + "0" * zeros for zeros in (20, 400)]
    assert probe({"type": "integer", "multipleOf": 97}, texts=texts)["allowed"] == [True, False]


def test_a_name_counts_once_towards_min_properties(probe):
    texts = ['{"a": 1, "b": 1}', '{"a": 1, "a": 1}']
    assert probe({"minProperties": 2}, texts=texts)["allowed"] == [True, False]


@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_thousands_of_titled_choices_are_served(probe, keyword):
    members = [{"const": number, "title": "t"} for number in [*range(2100), 7.0]]
    reply = probe({keyword: members}, texts=["2099", "2100", "7"])
    assert reply["allowed"] == [True, False, keyword == "anyOf"]


@pytest.mark.parametrize(
    "pattern",
    ["^(a+b?){1,3}$", "a.{0,3}c", "^((ab?){0,2}c?){0,2}$", "^((?!ab).){0,3}$", "^[ab]{2,4}$"],
)
def test_bounded_repeats_match_as_in_python(probe, pattern):
    words = ["".join(each) for size in range(6) for each in itertools.product("abc", repeat=size)]
    reply = probe({"pattern": pattern}, texts=[json.dumps(word) for word in words])
    assert reply["allowed"] == [re.search(pattern, word) is not None for word in words]


def test_a_pattern_may_name_general_categories(probe):
    texts = ['"Éa北"', '"éa"', '"É1"', '"É\u200b"']
    reply = probe({"pattern": r"^\p{Lu}[^\p{Cf}\p{N}]+$"}, texts=texts)
    assert reply["allowed"] == [True, False, False, False]


def test_a_pattern_outranks_its_format_only_for_a_tool_that_is_not_strict(probe):
    schema = requiring(a={"type": "string", "format": "time", "pattern": "^10:30$"})
    assert "`format`" in probe(schema, dialect=DIALECTS["hermes"])["refusal"]
    (value,) = probe(schema, dialect=DIALECTS["hermes"], strict=False, count=1)["values"]
    assert json.loads(value) == {"a": "10:30"}


def test_a_bounded_tagged_string_may_hold_a_tag_like_its_own(probe):
    schema = requiring(a={"type": "string", "minLength": 7, "maxLength": 12})
    call = "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>"
    values = ["x</args>", "x</args>12345", "</arg>", "x</arg_value>"]
    reply = probe(schema, dialect=DIALECTS["glm45"], texts=[call.format(v) for v in values])
    assert reply["allowed"] == [True, False, False, False]


def test_tagged_strings_of_many_lengths_fit_in_one_grammar(probe):
    schema = {"properties": {f"a{n}": {"type": "string", "maxLength": n} for n in range(70, 100)}}
    call = "<tool_call>f\n<arg_key>a80</arg_key>\n<arg_value>{}</arg_value>\n</tool_call>"
    texts = [call.format("x" * length) for length in (80, 81)]
    assert probe(schema, dialect=DIALECTS["glm45"], texts=texts).get("allowed") == [True, False]
