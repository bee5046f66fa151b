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
