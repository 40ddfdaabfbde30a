"""The server's settings, one struct per section of sojourn.toml."""

from sojourn_server.config.agents import Agent, provider_of
from sojourn_server.config.load import Source, imported, load, resolve
from sojourn_server.config.settings import Config

__all__ = ["Agent", "Config", "Source", "imported", "load", "provider_of", "resolve"]
