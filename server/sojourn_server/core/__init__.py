"""Everything that Sojourn decides, with no I/O, clock or randomness. Start at `machine.py`.

A session is a journal of events, and its `State` is what they add up to. The modules here hold
what all features share: the machine, its inputs, the draft that collects events, and the tables
of commands, effects, waits and transitions. Each folder is one feature, with its own part of the
state, its fold and its decisions, and it enters these in the tables.
"""
