"""Everything that Sojourn decides, with no I/O, clock or randomness.

A session is a journal of events, and its `State` is their `fold`. To change it, the runtime
opens a `Draft` and hands it a command (`commands.decide`), the outcome of a step (`outcomes`) or
the time (`lifecycle.tick`). Each of these only emits events. `advance` then emits whatever
follows from the state alone, so ordinary running, waking and recovering are one code path.

A *step* is work outside the core: a model call, a tool call, a guard, a summary, a plan. Each is
begun by one event, and stays in `State.steps`, under that event's position, until another event
ends it. Once a draft is on disk, the runtime starts the steps that are there and stops those
that are not. That gives three promises at once: a step's start is durable before it runs, a
cancel stops it, and an outcome that comes late finds no step and is dropped.
"""
