"""The cases, by where the input comes from."""

from benchmarks.abuse.cases import files, floods, history, replies, requests, web, workers

__all__ = ["files", "floods", "history", "replies", "requests", "web", "workers"]
