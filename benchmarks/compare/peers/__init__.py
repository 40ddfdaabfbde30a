"""One module for each framework, with an environment of its own built from ../pins.

The driver imports a module too, so each imports its framework only inside the function that runs
in the peer's process. One with HEALTH is an HTTP server, and its `turn` is the client's side. One
without is a library behind `host.serve`. The scripts for Node are driven by ../node.py.
"""
