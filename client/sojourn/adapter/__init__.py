"""Makes a tool of a Python function, in the same way for the server, a client and a worker.

| Module | Job |
|---|---|
| `callables`, `docstrings` | What a callable takes, and what it says of itself |
| `shapes`, `fields`, `pydantic_fields` | A type's JSON Schema, and JSON as a value of that type |
| `functions` | A function's schema, and the binding of one call's arguments |
| `protocols`, `attributes`, `sources` | What a value holds, and which of that is secret |
| `values`, `results` | A returned value as JSON, and as a result within the limits |
| `calls` | One call from its arguments to its result |
| `lifespan` | Hooks that open and close what tools share |
"""

from sojourn.adapter.calls import Call, run
from sojourn.adapter.functions import Function
from sojourn.adapter.lifespan import LifespanError, lifespans
from sojourn.adapter.results import failure_of, result_of
from sojourn.adapter.values import Image

__all__ = [
    "Call",
    "Function",
    "Image",
    "LifespanError",
    "failure_of",
    "lifespans",
    "result_of",
    "run",
]
