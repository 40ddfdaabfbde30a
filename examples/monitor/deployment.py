"""A stand-in for a cluster, in which one more replica is ready at each look."""

import itertools

REPLICAS = 3
_looks = itertools.count(1)


def check_deployment() -> str:
    """Says how many replicas are ready. The deployment is healthy when all are."""
    return f"{min(next(_looks), REPLICAS)} of {REPLICAS} replicas are ready."
