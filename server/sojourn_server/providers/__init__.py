"""The providers that workflows bind by name: checks and evidence."""

from sojourn_server.hooks import Answer, Assignment
from sojourn_server.providers.base import (
    CheckProvider,
    EvidenceProvider,
    Participant,
    Provider,
    Required,
)
from sojourn_server.providers.bindings import Bindings
from sojourn_server.providers.results import (
    Absent,
    Ask,
    Fail,
    Finding,
    Pass,
    ProviderRefused,
    ProviderUnavailable,
    Record,
    Unavailable,
    Value,
    Verdict,
)

__all__ = [
    "Absent",
    "Answer",
    "Ask",
    "Assignment",
    "Bindings",
    "CheckProvider",
    "EvidenceProvider",
    "Fail",
    "Finding",
    "Participant",
    "Pass",
    "Provider",
    "ProviderRefused",
    "ProviderUnavailable",
    "Record",
    "Required",
    "Unavailable",
    "Value",
    "Verdict",
]
