"""One module for each scenario. Its docstring's first line is its title, and it has:

UNIT, SIZES, QUICK    what grows, and the sizes for a full run and for a quick one
measure(rig, size)    gives the figures for one size, by name, on a rig of its own
"""
