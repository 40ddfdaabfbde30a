"""Finds the work that has crashed a server, so that it fails and all other work goes on."""
