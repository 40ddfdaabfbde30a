"""Has Pydantic read its own types, and those that `shapes` does not know.

It is imported only for a signature that has such a type.
"""

import inspect
import itertools
import json
from typing import Any

from sojourn.adapter import unions
from sojourn.adapter.fields import ABSENT, Field, Json, NoJsonFormError, with_names

_LIBRARIES = {"pydantic", "pydantic_core", "annotated_types"}
_HOOKS = (
    "__get_pydantic_core_schema__",
    "__get_pydantic_json_schema__",
    "__pydantic_config__",
    "__pydantic_fields__",
)
_MAX_PROBLEMS = 10


def is_field(default: object) -> bool:
    """Whether a default is written as `Field(...)`."""
    return hasattr(type(default), "is_required") and is_its(default)


def is_its(note: object) -> bool:
    """Whether a note in `Annotated` is an instruction to Pydantic."""
    homes = {str(kind.__module__).partition(".")[0] for kind in type(note).__mro__}
    return not homes.isdisjoint(_LIBRARIES) or is_customised(note)


def is_customised(kind: object) -> bool:
    return any(inspect.getattr_static(kind, hook, None) is not None for hook in _HOOKS)


def field(name: str, hint: Any, default: Any, definitions: Json) -> Field:
    """Reads one parameter, and adds what its schema refers to to `definitions`."""
    try:
        import pydantic
    except ImportError:
        raise TypeError(f"only Pydantic can read {hint!r}: install pydantic") from None

    # Pydantic validates a function by calling it, so it gets a stand-in with this one parameter.
    def collect(**arguments: Any) -> Any:
        return arguments["value"]

    stand_in: Any = collect
    kind = inspect.Parameter.KEYWORD_ONLY
    only = inspect.Parameter("value", kind, default=default, annotation=hint)
    stand_in.__signature__ = inspect.Signature([only])
    stand_in.__annotations__ = {"value": hint}
    try:
        adapter = pydantic.TypeAdapter[Any](stand_in)
        whole = _schema(adapter, definitions)
    except Exception as error:
        # What follows the first sentence is advice for those who call Pydantic themselves.
        cause = str(error).partition("\n")[0].partition(". ")[0]
        formless = (pydantic.PydanticSchemaGenerationError, pydantic.PydanticInvalidForJsonSchema)
        refusal = NoJsonFormError if isinstance(error, formless) else TypeError
        raise refusal(f"it has no JSON Schema: {cause}") from None
    [(key, schema)] = whole["properties"].items()

    validator = _validator(adapter)

    def validated(arguments: Json) -> Any:
        try:
            return validator.validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            problems = (
                f"{_place(problem['loc'][1:])}: {problem['msg']}".removeprefix(": ")
                for problem in error.errors(include_url=False, include_input=False)[:_MAX_PROBLEMS]
            )
            raise ValueError("; ".join(problems)) from None

    if schema.get("writeOnly"):  # The default of a secret is only a row of stars.
        schema.pop("default", None)
    required = key in whole.get("required", ())
    makes_default = not required and (default is ABSENT or is_field(default))
    return Field(
        name,
        name if key == "value" else key,
        schema,
        lambda value: validated({key: value}),
        required,
        fallback=(lambda: validated({})) if makes_default else None,
    )


def _validator(adapter: Any) -> Any:
    from pydantic_core import SchemaValidator

    if not unions.has_open_union(adapter.core_schema):
        return adapter
    # Each model has a validator of its own, in which the unions are as they were.
    return SchemaValidator(unions.with_chosen_options(adapter.core_schema), _use_prebuilt=False)


def _place(path: tuple[str | int, ...]) -> str:
    return ".".join(str(step) for step in path if step != unions.ANY_OPTION)


def _schema(adapter: Any, definitions: Json) -> Json:
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """Leaves out titles, which only repeat names and cost tokens in every request."""

        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def field_title_should_be_set(self, schema: object) -> bool:
            return False

        def enum_schema(self, schema: Any) -> Json:
            return with_names(super().enum_schema(schema), schema["members"])

    # Two types of one name may meet in a signature, and the later one then gets a number.
    for suffix in itertools.chain([""], (f"_{number}" for number in itertools.count(2))):
        template = f"#/$defs/{{model}}{suffix}"
        schema: Json = adapter.json_schema(schema_generator=Untitled, ref_template=template)
        found = {name + suffix: each for name, each in schema.pop("$defs", {}).items()}
        if all(definitions.get(name, each) == each for name, each in found.items()):
            break
    definitions |= found
    return schema
