"""The same five workloads on Sojourn and on other agent frameworks."""
