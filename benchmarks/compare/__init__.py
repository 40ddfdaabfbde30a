"""The same workloads on Sojourn and on other agent frameworks."""
