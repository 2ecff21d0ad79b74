"""Reads the API's OpenAPI description, and prints its schemas as TypeScript types."""

import json
import sys
from typing import Any

PLAIN = {"integer": "number", "number": "number", "string": "string", "boolean": "boolean", "null": "null"}


def typescript_type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return f'Api["{schema["$ref"].split("/")[-1]}"]'
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(map(typescript_type, choices))
    if words := schema.get("enum") or ("const" in schema and [schema["const"]]):
        return " | ".join(map(json.dumps, words))
    if isinstance(schema["type"], list):
        return " | ".join(typescript_type(schema | {"type": kind}) for kind in schema["type"])
    if schema["type"] == "array":
        return f"({typescript_type(schema['items'])})[]"
    if schema["type"] != "object":
        return PLAIN[schema["type"]]
    if values := schema.get("additionalProperties"):
        return f"Record<string, {typescript_type(values)}>"
    fields = schema.get("properties", {}).items()
    required = schema.get("required", [])
    return (
        "{ "
        + "".join(f"{name}{'' if name in required else '?'}: {typescript_type(own)}; " for name, own in fields)
        + "}"
    )


schemas = json.load(sys.stdin)["components"]["schemas"]
print("interface Api {", *(f"  {name}: {typescript_type(schema)};" for name, schema in schemas.items()), "}", sep="\n")
