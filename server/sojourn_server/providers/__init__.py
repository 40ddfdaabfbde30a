"""The providers that workflows bind by name: checks and evidence."""

from sojourn_server.hooks import Answer, Assignment
from sojourn_server.providers.base import CheckProvider, EvidenceProvider, Provider, Required
from sojourn_server.providers.bindings import Bindings
from sojourn_server.providers.results import (
    Absent,
    Ask,
    Fail,
    Finding,
    Pass,
    ProviderRefused,
    ProviderUnavailable,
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
    "Pass",
    "Provider",
    "ProviderRefused",
    "ProviderUnavailable",
    "Required",
    "Unavailable",
    "Value",
    "Verdict",
]
