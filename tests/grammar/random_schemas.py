"""Random JSON Schemas. They draw on few names and values, so that their keywords meet."""

import random

NAMES = ["a", "b", "ab", "title", "x-1", "é"]
SCALARS = [None, True, False, 0, 1, 7, -3, 2.5, "", "a", "ab", "12", "null", " a", 'a"\\\n', "é"]
VALUES = [*SCALARS, [], [1, "a"], {}, {"a": 1}]
# Python and ECMAScript give these the same meaning, but for `$` before a last line break.
PATTERNS = [
    "^a",
    "b",
    r"^[a-c]{1,4}$",
    r"^[0-9]+(-[0-9]+)?$",
    r"^[^a\n]*$",
    r'["\\]',
    "^(?!ab)[abé]{2}",
    "^(a|b.)+x",
    "^é|^x-",
]
FORMATS = ["date", "time", "email", "ipv4", "ipv6", "uuid", "colour"]
TYPES = ["object", "object", "array", "string", "string", "integer", "number", "boolean", "null"]


class SchemaMaker:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def document(self, kind=None):
        """Only a value inside another may refer to the root, so no reference loops in place."""
        kind = kind or self.random.choice(TYPES[:7])
        self.definitions = {}
        return {**self.schema(3, kind), "$defs": self.definitions}

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, choices, most):
        return self.random.sample(choices, self.random.randint(1, most))

    def sometimes(self, probability, **makers):
        return {keyword: make() for keyword, make in makers.items() if self.chance(probability)}

    def inner(self, depth):
        if self.chance(0.06):
            return self.random.choice([True, {}, False, {"$ref": "#"}])
        return self.schema(depth - 1, self.random.choice(TYPES if depth > 1 else TYPES[3:]))

    def schema(self, depth, kind, typed=0.9):
        keywords = self.own_keywords(depth, kind)
        if self.chance(typed):
            keywords["type"] = kind if self.chance(0.8) else list({kind: 0, self.kind(): 0})
        if self.chance(0.1) and kind != "object":
            keywords["enum"] = self.random.sample(VALUES, 15)
        elif self.chance(0.1) and depth < 2 and kind != "object":
            return {"const": self.random.choice(VALUES)}
        if depth > 0:
            keywords |= self.combinations(depth, kind)
        return dict(self.random.sample(list(keywords.items()), len(keywords)))

    def kind(self):
        return self.random.choice(TYPES)

    def combinations(self, depth, kind):
        def member():
            return self.schema(depth - 1, kind if self.chance(0.93) else self.kind(), typed=0.4)

        def members():
            return [member() for _ in range(self.random.randint(1, 3))]

        def reference():
            target = member()
            name = f"d{len(self.definitions)}"
            self.definitions[name] = target
            return f"#/$defs/{name}"

        keywords = self.sometimes(0.12, anyOf=members, oneOf=members, allOf=members)
        keywords |= self.sometimes(0.12, **{"$ref": reference})
        keywords |= self.sometimes(0.05, **{"not": member})
        if self.chance(0.05):
            keywords |= {"if": member(), **self.sometimes(0.7, **{"then": member, "else": member})}
        if kind == "object":
            keywords |= self.sometimes(0.04, dependentSchemas=lambda: {"a": member()})
        return keywords

    def own_keywords(self, depth, kind):
        between = self.random.randint
        choice = self.random.choice
        if kind == "object":
            return self.object_keywords(depth)
        if kind == "array":
            return {
                **self.sometimes(0.7, items=lambda: self.inner(depth)),
                **self.sometimes(
                    0.3, minItems=lambda: between(0, 2), maxItems=lambda: between(1, 4)
                ),
                **self.sometimes(0.2, prefixItems=lambda: [self.inner(depth), self.inner(depth)]),
                **self.sometimes(
                    0.05,
                    uniqueItems=lambda: True,
                    contains=lambda: self.inner(depth),
                    unevaluatedItems=lambda: self.inner(depth),
                ),
            }
        if kind == "string":
            return self.sometimes(
                0.3,
                minLength=lambda: between(0, 3),
                maxLength=lambda: choice([2, 3, 5, 12, 40]),
                pattern=lambda: choice(PATTERNS),
            ) or self.sometimes(0.3, format=lambda: choice(FORMATS))
        if kind in ("integer", "number"):
            return self.sometimes(
                0.2,
                minimum=lambda: choice([-120, -1.5, 0, 1]),
                exclusiveMinimum=lambda: choice([-7, 0, 0.25]),
                maximum=lambda: choice([1, 7, 99.9, 2**53]),
                exclusiveMaximum=lambda: choice([2.5, 7, 1000]),
                multipleOf=lambda: choice([2, 3, 0.5, 10]),
            )
        return {}

    def object_keywords(self, depth):
        return {
            **self.sometimes(
                0.85, properties=lambda: {name: self.inner(depth) for name in self.some(NAMES, 3)}
            ),
            **self.sometimes(0.5, required=lambda: self.some(NAMES, 2)),
            **self.sometimes(
                0.12,
                additionalProperties=lambda: self.chance(0.6) and self.inner(depth),
                patternProperties=lambda: {
                    key: self.inner(depth) for key in self.some(PATTERNS, 2)
                },
            ),
            **self.sometimes(
                0.05,
                minProperties=lambda: self.random.randint(0, 2),
                maxProperties=lambda: self.random.randint(1, 3),
                propertyNames=lambda: self.schema(0, "string"),
                unevaluatedProperties=lambda: self.chance(0.5) and self.inner(depth),
                dependentRequired=lambda: {"b": self.some(NAMES, 2)},
            ),
        }
