"""Runs recorded turns again under the present config, and says how they differ.

Each turn gets a new session on a private server, whose history is what the model was sent at that
point of the recording. The recorded journal never enters that server, so none of its open work can
go on there, and a turn that differs does not derail the next.

| File | Job |
|---|---|
| `recording.py`, `turns.py` | Read an export, and find what each of its turns was given and did |
| `setting.py`, `workers.py` | Build the session in which one turn is replayed |
| `sandbox.py` | The private server, on which no tool can run |
| `player.py`, `matching.py` | Play the client's part, and answer calls from the recording |
| `comparison.py`, `judges.py`, `report.py` | Find the differences, and put them in words |
| `run.py` | Joins these |
"""
