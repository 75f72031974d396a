"""Kimi's declarations of tools. The expected text is that of Moonshot's tool_declaration_ts.py."""

import pytest

from tests.text.test_chat_templates import PARAMETERS

SCHEMA = {
    "type": "object",
    "$defs": {
        "Stop": {
            "description": "A halt",
            "type": "object",
            "properties": {"next": {"$ref": "#/$defs/Stop"}},
        }
    },
    "properties": {
        **{name: schema for name, schema in PARAMETERS.items() if name != "either"},
        "stops": {
            "type": "array",
            "maxItems": 3,
            "items": {"$ref": "#/$defs/Stop", "description": "In order"},
        },
        "when": {"anyOf": [{"enum": ["now", 1, None]}, {"type": "boolean"}], "default": False},
    },
    "required": ["unit", "days"],
    "additionalProperties": False,
}
DECLARED = """\
# Tools

## functions
namespace functions {
// A halt
interface Stop {
  next?: Stop
}
// The forecast.

// Daily.
type weather = (_: {
  // maximum: 18446744073709551615, minimum: 1
  // Default: 1
  days: number,
  // Default: "°C"
  unit: "°C" | "°F",
  anything?: Array<any>,
  //  Where, e.g. "Zürich" or <東京>\x20
  city?: string,
  hours?: Array<number>,
  optional?: string | null,
  place?: {
    x: number
  },
  // maxItems: 3
  stops?: Array<
    // In order
    Stop
  >,
  // Default: False
  when?: "now" | 1 | None | boolean,
  [k: string]: never
}) => any;
type now = (_: {}) => any;
}
"""


def declare(probe, schema):
    function = {"name": "weather", "description": "The forecast.\n\nDaily.", "parameters": schema}
    return probe("typescript", tools=[{"function": function}, {"function": {"name": "now"}}])


def test_each_kind_of_type(probe):
    assert declare(probe, SCHEMA) == DECLARED


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"a": PARAMETERS["either"]}},
        {"properties": {"a": {"$ref": "#/definitions/a"}}},
        {"properties": {"a": {"enum": 3}}},
        {"properties": {"a": 3}},
        {"anyOf": [SCHEMA]},
    ],
)
def test_a_schema_that_cannot_be_shown_is_left_to_the_template(probe, schema):
    assert declare(probe, schema) is None
