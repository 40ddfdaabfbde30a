"""No module of the server or the SDK is in an import cycle."""

import graphlib

import grimp
import pytest


def test_no_module_is_in_an_import_cycle():
    graph = grimp.build_graph("sojourn_server", "sojourn", cache_dir=None)
    assert {"sojourn_server.core.machine", "sojourn.v1"} <= graph.modules
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))
