"""Imports every feature. That fills the tables of commands, effects, waits and transitions."""

import importlib
import pkgutil

from sojourn_server import core

for _module in pkgutil.walk_packages(core.__path__, f"{core.__name__}."):
    if _module.name.count(".") > 2:
        importlib.import_module(_module.name)
