"""Random JSON schemas, of the keywords that we say are enforced."""

NAMES = ["a", "b", "name", "é", "x/y", 'say "hi"']


def random_schema(chance):
    """Bounded enough that a random model soon comes to its end."""
    shared = _leaf(chance)
    return _node(chance, 2) | {"$defs": {"shared": shared}}


def _leaf(chance):
    low, size = chance.randint(-50, 50), chance.randint(0, 4)
    return chance.choice(
        [
            {"type": chance.choice(["boolean", "null", ["null", "boolean"]])},
            {"type": "integer", "minimum": low, "maximum": low + size * 100},
            {
                "type": "integer",
                "exclusiveMinimum": low,
                "exclusiveMaximum": low + 40,
                "multipleOf": size + 2,
            },
            {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + size + 0.5},
            {"type": "string", "minLength": size, "maxLength": size + 3},
            {"type": "string", "pattern": chance.choice(["^[a-c]{2}-[0-9]{1,3}$", "^(yes|no)$"])},
            {"type": "string", "format": chance.choice(["date", "uuid", "ipv4"])},
            {"enum": chance.sample([1, 12, 2.5, "one", "日本", None, True, [1], {"k": "v"}], size + 1)},
            {"const": chance.choice(["\n", "<|end|>", -3]), "description": "no effect"},
        ]
    )


def _node(chance, depth):
    if not depth or chance.random() < 0.15:
        return {"$ref": "#/$defs/shared"} if chance.random() < 0.2 else _leaf(chance)
    children = [_node(chance, depth - 1) for _ in range(chance.randint(1, 3))]
    names, least = chance.sample(NAMES, len(children)), chance.randint(0, 2)
    shape = {
        "type": "object",
        "properties": dict(zip(names, children, strict=True)),
        "required": names[:least],
    }
    return chance.choice(
        [
            shape | {"additionalProperties": False},
            {"allOf": [shape, {"properties": dict.fromkeys(names, True), "additionalProperties": False}]},
            {"type": "array", "items": children[0], "minItems": least, "maxItems": least + 1},
            {"type": "array", "prefixItems": children, "items": False, "minItems": 1},
            {"anyOf": children},
            {"oneOf": [{"type": "null"}, shape | {"additionalProperties": False}]},
        ]
    )


def unruly_schema(chance, depth=2):
    """It mixes any keywords at all, so many such schemas must be refused, and some allow nothing."""

    def child():
        return unruly_schema(chance, depth - 1) if depth and chance.random() < 0.7 else _leaf(chance)

    def some(items):
        return chance.sample(items, chance.randint(1, min(3, len(items))))

    def number():
        return chance.randint(0, 3)

    def tagged():
        return {"type": "object", "properties": {"a": {"enum": some(NAMES)}, "b": _leaf(chance)}}

    names = [
        lambda: {"enum": some(NAMES)},
        lambda: {"type": "string"},
        lambda: {"pattern": chance.choice(["^[ab]+$", "e", "^n"])},
        lambda: {"minLength": number(), "maxLength": 4},
        lambda: {"format": chance.choice(["uuid", "date", "uuid4", "email", "phone"])},
        child,
    ]
    formats = ["date", "uuid4", "uri-reference", "json-pointer", "base64", "path", "regex", "ipvanyaddress"]
    makers = {
        "type": lambda: some(["object", "array", "string", "integer", "null"]),
        "properties": lambda: {name: child() for name in some(NAMES)},
        "patternProperties": lambda: {chance.choice(["^a", "e$"]): child()},
        "required": lambda: some(NAMES),
        "propertyNames": lambda: chance.choice(names)(),
        "prefixItems": lambda: [child()],
        "dependentRequired": lambda: chance.choice([{}, {"a": ["b"]}]),
        "uniqueItems": lambda: chance.random() < 0.5,
        "format": lambda: chance.choice(formats),
        "maximum": lambda: chance.choice([2, 1e300]),
        "$ref": lambda: chance.choice(["#/$defs/shared", "#/elsewhere/kept", "#named"]),
    }
    for keyword in ("anyOf", "oneOf", "allOf"):
        makers[keyword] = lambda: [child(), child()]
    if chance.random() < 0.15:
        return {"oneOf": [tagged(), tagged()]}
    for keyword in ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"):
        makers[keyword] = number
    for keyword in (
        *("items", "additionalProperties", "unevaluatedProperties", "unevaluatedItems", "additionalItems"),
        *("not", "if", "then", "contains", "nullable", "id", "x-note", "minimun"),
    ):
        makers[keyword] = lambda: chance.choice([True, False, {}, child(), child()])
    schema = {keyword: makers[keyword]() for keyword in chance.sample(list(makers), chance.randint(1, 4))}
    if chance.random() < 0.6:
        schema["type"] = chance.choice(["object", "object", "array", "string"])
    if depth == 2:
        schema["$defs"] = {"shared": _leaf(chance), "other": _leaf(chance) | {"$anchor": "named"}}
        schema["elsewhere"] = {"kept": _leaf(chance)}
    return schema
