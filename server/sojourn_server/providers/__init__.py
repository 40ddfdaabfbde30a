"""The providers that workflows bind by name: checks and evidence."""

from sojourn_server.providers.bindings import Bindings, ProviderRefused, ProviderUnavailable
from sojourn_server.providers.subjects import Answer, Assignment

__all__ = ["Answer", "Assignment", "Bindings", "ProviderRefused", "ProviderUnavailable"]
