"""Looks through partials, methods and decorators to what a callable still takes."""

import contextlib
import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from sojourn.context import Context

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)

# Context is often imported for type checkers alone, so its usual spellings are always known.
_PACKAGE = types.SimpleNamespace(Context=Context)
_KNOWN_NAMES = {"Context": Context, "sojourn": _PACKAGE, "sojourn_server": _PACKAGE}


class Outline:
    """What is known of a callable before it is called. Raises TypeError if nothing can be."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = ""
        self.doc = ""
        self.fixed: dict[str, Any] = {}
        """The arguments that a partial, a method or a decorator supplies, by name."""
        self.is_async = False
        self.yields = False
        self._written: Any = function
        self._note_kind(function)
        try:
            self.parameters = {parameter.name: parameter for parameter in self._read(function)}
        except (ValueError, RecursionError) as error:
            raise TypeError(f"cannot read the function's signature: {error}") from None

    def annotation(self, parameter: Parameter) -> Any:
        """Evaluates one parameter's type, since another may name what only a type checker sees."""
        if parameter.annotation is parameter.empty:
            return Any
        return evaluated(parameter.annotation, self._written)

    def is_context(self, parameter: Parameter) -> bool:
        if parameter.kind in VARIADIC:
            return False
        if parameter.annotation is parameter.empty:
            return parameter.name == "context"
        try:
            hint = self.annotation(parameter)
        except Exception:
            return False
        if typing.get_origin(hint) is typing.Annotated:
            hint = typing.get_args(hint)[0]
        return hint in (Context, Context | None)

    def variables(self) -> dict[str, Any]:
        """Those of the function's closure and of its module."""
        module = getattr(self._written, "__globals__", {}).copy()
        named = {name: each for name, each in module.items() if not name.startswith("__")}
        return named | _closure(self._written)

    def _note_kind(self, function: Any) -> None:
        """Only the outermost layer counts, since a sync wrapper may block before it awaits."""
        while isinstance(function, functools.partial):
            function = function.func
        self.is_async = any(
            inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
            for each in (function, type(function).__call__)
        )

    def _read(self, function: Any) -> list[Parameter]:
        self._written = function
        if isinstance(function, functools.partial):
            self._note_words(vars(function).get("__name__"), vars(function).get("__doc__"))
            return self._without(self._read(function.func), function.args, function.keywords)
        if inspect.ismethod(function):
            self._note_words(getattr(function, "__name__", None), inspect.getdoc(function))
            return self._without(self._read(function.__func__), (function.__self__,), {})
        if inspect.isclass(function):
            self._note_words(function.__name__, own_doc(function))
            return list(inspect.signature(function).parameters.values())
        if inspect.isroutine(function) or hasattr(function, "__wrapped__"):
            return self._read_function(function)
        name = getattr(function, "__name__", None) or type(function).__name__
        self._note_words(name, function.__call__.__doc__ or function.__doc__)
        if hasattr(function, "__signature__"):
            return list(inspect.signature(function).parameters.values())
        return self._read(function.__call__)

    def _read_function(self, function: Any) -> list[Parameter]:
        self._note_words(getattr(function, "__name__", None), function.__doc__)
        self.yields |= inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        if not hasattr(function, "__wrapped__"):
            return list(inspect.signature(function).parameters.values())
        inner = self._read(function.__wrapped__)
        if not (inspect.isfunction(function) or hasattr(function, "__signature__")):
            return inner
        own = list(inspect.signature(function, follow_wrapped=False).parameters.values())
        kinds = {parameter.kind for parameter in own}
        # A wrapper that spells out its parameters may have added or supplied some.
        if hasattr(function, "__signature__") or kinds.isdisjoint(VARIADIC):
            supplied = {each.name for each in inner if each.kind not in VARIADIC}
            self.fixed |= dict.fromkeys(supplied - {each.name for each in own})
            return own
        if Parameter.VAR_KEYWORD in kinds:
            return inner
        return [p.replace(kind=p.POSITIONAL_ONLY) if p.kind in POSITIONAL else p for p in inner]

    def _note_words(self, name: object, doc: object) -> None:
        """The outermost layer that has a name or a docstring gives it."""
        if not self.name and isinstance(name, str):
            self.name = name
        if not self.doc and isinstance(doc, str) and doc != functools.partial.__doc__:
            self.doc = inspect.cleandoc(doc)

    def _without(
        self, parameters: list[Parameter], args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> list[Parameter]:
        stand_in = inspect.Signature(parameters)
        stand_in.bind_partial(*args, **keywords)
        positional = [parameter.name for parameter in parameters if parameter.kind in POSITIONAL]
        self.fixed |= dict(zip(positional, args, strict=False)) | keywords
        left, by_position = [], True
        for parameter in parameters:
            if parameter.name in self.fixed and parameter.kind not in VARIADIC:
                # Whatever came by position after this would land on the bound parameter.
                by_position &= parameter.name not in keywords or parameter.kind not in POSITIONAL
            elif by_position or parameter.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
                left.append(parameter)
            elif parameter.kind is not Parameter.VAR_POSITIONAL:
                left.append(parameter.replace(kind=Parameter.KEYWORD_ONLY))
        return left


def own_doc(kind: type) -> str:
    """A class's docstring, unless a base class or the dataclass decorator wrote it."""
    doc = vars(kind).get("__doc__")
    written = isinstance(doc, str) and not doc.startswith(f"{kind.__name__}(")
    return inspect.cleandoc(str(doc)) if written else ""


def _closure(function: Any) -> dict[str, Any]:
    if inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # A variable of the closure is not set yet.
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            return {name: cell.cell_contents for name, cell in cells}
    return {}


def evaluated(annotation: Any, owner: Any) -> Any:
    """Evaluates the strings in an annotation, with the names that its owner can see."""
    names = dict(_KNOWN_NAMES)
    for each in reversed(owner.__mro__) if inspect.isclass(owner) else [owner]:
        module = sys.modules.get(getattr(each, "__module__", None) or "")
        names |= getattr(each, "__globals__", vars(module) if module else {})
    names |= {each.__name__: each for each in getattr(owner, "__type_params__", ())}
    if inspect.isclass(owner):
        inner = {name: each for name, each in vars(owner).items() if inspect.isclass(each)}
        names |= inner | {owner.__name__: owner}
    names |= _closure(owner)
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    # With locals of its own, typing does not reuse what a name meant in another module.
    return typing.get_type_hints(holder, names, {}, include_extras=True)["it"]
