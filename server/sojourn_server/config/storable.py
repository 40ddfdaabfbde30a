"""Says which parts of request options may be stored.

Any text there may be a credential, whatever its field is called. So text is stored only in the
fields that providers document for something else, and a field missing from that list is safe.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from sojourn.text import HIDDEN

Place = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""

SECRET_FIELD = re.compile(
    r"(authorization|authentication|headers|password|secret|credentials?|connection.?string"
    r"|(api|access|account|private|secret|subscription).?key"
    r"|(^|(authorization|access|auth|api|bearer|refresh|security|session).?)token)$",
    re.IGNORECASE,
)
# In these patterns a dot leads into a table, and a list has the path of its items.
_TEXT = re.compile(
    r"user|safety_identifier|metadata\.user_id|prompt_cache_(key|retention)|service_tier|speed"
    r"|inference_geo|verbosity|truncation|include|modalities|stop|stop_sequences|keep_alive"
    r"|reasoning_(effort|format)|(reasoning|thinking|output_config|text|cache_control)"
    r"\.(type|effort|summary|display|verbosity|ttl)|chat_template_kwargs\.reasoning_effort"
    r"|tool_choice(\.(type|mode|name|function\.name))?|anthropic_beta|anthropic_version"
    r"|context_management(\.edits)?\.((trigger|keep|clear_at_least)\.)?(type|exclude_tools)"
    r"|models?|route|transforms|provider\.(order|only|ignore|sort|data_collection|quantizations)"
    r"|plugins\.(id|engine)|grammar|guided_(regex|choice|grammar)|samplers|mcp_servers\.(type|name)"
    r"|safety_settings\.(category|threshold)|search_parameters\.mode"
    r"|tools\.(type|name|server_label|mcp_server_name|require_approval|container\.type)"
    r"|tools\.(allowed_tools|(filters\.)?(allowed|blocked)_domains|vector_store_ids)"
    r"|(tools|web_search_options)\.search_context_size"
    r"|(tools|web_search_options)\.user_location(\.approximate)?"
    r"\.(type|city|region|country|timezone)"
)
_WHOLE = re.compile(
    r"logit_bias|json_schema|guided_json|response_format\.(type|schema|json_schema)"
    r"|(text|output_config)\.format"
)
_NAME = re.compile(r"[A-Za-z][a-z]{0,19}([_A-Z-][a-z]{1,19}){0,7}")


def private_in(options: dict[str, Any], keys: Collection[str] = ()) -> Iterator[tuple[Place, Any]]:
    """The values that must not be stored, including any that holds one of the known `keys`."""
    for name, value in options.items():
        yield from _private(value, (name,), str(name), keys)


def _private(
    value: Any, place: Place, path: str, keys: Collection[str]
) -> Iterator[tuple[Place, Any]]:
    if value is None or isinstance(value, bool):
        return
    if SECRET_FIELD.search(path.rpartition(".")[2]):
        yield place, value
    elif _WHOLE.fullmatch(path) or (isinstance(value, str) and _TEXT.fullmatch(path)):
        if any(key in str(value) for key in keys):
            yield place, value
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _private(item, (*place, index), path, keys)
    # A table whose keys are not plain names holds data in them.
    elif isinstance(value, dict) and all(_NAME.fullmatch(str(name)) for name in value):
        for name, item in value.items():
            yield from _private(item, (*place, name), f"{path}.{name}", keys)
    elif not isinstance(value, int | float):
        yield place, value


def without_private(options: dict[str, Any]) -> dict[str, Any]:
    for place, _ in list(private_in(options)):
        options = with_value(options, place, HIDDEN)
    return options


def with_value(options: Any, place: Place, value: Any) -> Any:
    """A copy in which this value stands at that place."""
    if not place:
        return value
    changed: Any = dict(options) if isinstance(options, dict) else list(options)
    changed[place[0]] = with_value(options[place[0]], place[1:], value)
    return changed
