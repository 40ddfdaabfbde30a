"""Recognises a tool call that a model wrote as text, because its server did not parse it."""

import re
from typing import Any

from sojourn_server.core import schemas

# A call is found by its start, so only this much is read at each end of a long text.
_READ_CHARS = 16_000
_NAME = r"(?:functions\.|default_api\.)?([\w.-]{1,128})"
_JSON_NAME = rf"[^<]{{0,2000}}?[\"']name[\"']\s*:\s*[\"']{_NAME}"
_OPENER = (
    r"(?:<\|?(?:tool_calls?|function_calls?|tool_use|tools|python_tag|python_start|tool_call_start"
    r"|tool_call_begin|action_start)\|?>|\[TOOL_(?:CALLS|REQUEST)\]|\bfunctools(?=\[)"
    r"|<start_function_call>|<.tool.sep.>|<.tool.call.begin.>)"
)
_TAG_SIGNS = ("<", "[", "to=", "Action:")
_TAGGED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        _OPENER + _JSON_NAME,
        rf"{_OPENER}\s{{0,20}}(?:\[|call:|<name>)?{_NAME}",
        rf"<function={_NAME}",
        rf"<[^\s<>]{{0,20}}(?:invoke|function|tool_call|tool) name=\"{_NAME}",
        rf"\bto=functions\.{_NAME}",
        rf"(?m)^Action: {_NAME}\s{{1,20}}Action Input:",
    )
]
_TOOL_FENCE = re.compile(
    rf"```tool_(?:code|calls?)\s{{1,20}}(?:(?:print\(|\[)?{_NAME}\(|{_JSON_NAME})"
)
_PYTHONIC = re.compile(rf"\[?{_NAME}\((?:\w+ ?=.*|\{{.*\}})?\)\]?", re.DOTALL)
_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_JSON_LINE = re.compile(r"^[\[{]", re.MULTILINE)
_ARGUMENTS = {"arguments", "parameters", "args", "input", "action_input", "tool_input"}
_NAMES = ("name", "tool", "tool_name", "function", "action")
_SHOW = re.compile(
    r"\b(?:show|example|sample|print|repeat|echo|quote|write|would|looks? like|(?:only|just) the"
    r"|(?:without|not|n't) (?:call|run))",
    re.IGNORECASE,
)
_FORM = re.compile(
    r"json|xml|syntax|payload|(?:tool|function)[_ ]call|\"arguments\"", re.IGNORECASE
)


def asks_to_see_one(message: str) -> bool:
    """Whether a user's message asks for a call to be shown, so that one is a proper answer."""
    ends = _ends(message, 500)
    return bool(_FORM.search(ends) and _SHOW.search(ends))


def tools_named(text: str) -> set[str]:
    """The tools that the text calls, as `plain_name` gives them. What it only quotes is no call."""
    if not any(map(text.__contains__, ("(", "{", *_TAG_SIGNS))):
        return set()
    text = text.strip()
    ends, bare = _ends(text, _READ_CHARS), schemas.unfenced(text)
    names = {name for found in _TOOL_FENCE.findall(ends) for name in found if name}
    if any(sign in ends for sign in _TAG_SIGNS):
        prose = _CODE.sub("", ends)
        names.update(name for pattern in _TAGGED for name in pattern.findall(prose))
    if found := _PYTHONIC.fullmatch(bare):
        names.add(found[1])
    if bare.endswith(("}", "]")) and (start := _JSON_LINE.search(bare)):
        # Words that end in a colon present the JSON. Other words only announce the call.
        presented = bare[: start.start()].rstrip().endswith(":")
        names.update(() if presented else _json_names(bare[start.start() :]))
    return set(map(plain_name, names))


def plain_name(name: str) -> str:
    """Providers are sent a name without the characters that they refuse."""
    return re.sub(r"[^\w-]", "_", name.removeprefix("functions."))


def _ends(text: str, chars: int) -> str:
    return text if len(text) <= 2 * chars else f"{text[:chars]}\n{text[-chars:]}"


def _json_names(text: str) -> list[str]:
    if len(text) > schemas.MAX_JSON_BYTES:
        return []
    for candidate in (text, re.split(r"\n|(?<=\}); ?(?=\{)", text, maxsplit=1)[0]):
        try:
            return _called(schemas.parse(candidate))
        except ValueError:
            continue
    return []


def _called(value: Any, depth: int = 0) -> list[str]:
    if isinstance(value, list) and depth < 8:
        return [name for item in value for name in _called(item, depth + 1)]
    # A description marks a tool's definition, which has the same keys as a call.
    if not isinstance(value, dict) or "description" in value:
        return []
    if not _ARGUMENTS.isdisjoint(value):
        return [name for key in _NAMES if isinstance(name := value.get(key), str)]
    inner = [value.get(key) for key in ("tool_calls", "tool_call", "function_call", "function")]
    return _called(inner, depth + 1)
