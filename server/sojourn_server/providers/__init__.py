"""The providers that workflows bind by name: checks and evidence."""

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
from sojourn_server.providers.subjects import Answer, Assignment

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
