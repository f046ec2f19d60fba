"""Anthropic's Messages API: calls, results, reasoning and images as typed content blocks."""

from treadle.data.messages.vendors.turns import call, media_part, object_of, result, text_part, without
from treadle.data.rows import Row


def block(given: Row) -> list[Row] | None:
    match given.get("type"):
        case "tool_use":
            return [call(given.get("name"), given.get("input"), given.get("id"))]
        case "tool_result":
            return [result(given.get("content", ""), given.get("tool_use_id"))]
        case "thinking":
            return [text_part(given.get("thinking"), "reasoning")]
        case "redacted_thinking":
            return []  # it is encrypted, so there is no text to learn
        case "image" if "source" in given:
            source = object_of(given["source"], "an image's source")
            return [media_part("image", source.get("url"), source.get("data"))]
    return None


def tool(given: Row) -> list[Row]:
    if "input_schema" not in given:
        return [given]
    function = without(given, "type", "cache_control")
    return [{"parameters" if key == "input_schema" else key: value for key, value in function.items()}]
