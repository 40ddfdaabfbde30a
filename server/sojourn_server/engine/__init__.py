"""Drives the machine: commits its rounds, tells clients, runs effects, and sleeps and wakes."""
