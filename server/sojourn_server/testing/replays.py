"""Recorded sessions as regression tests."""

import asyncio
import inspect
import io
import os
from pathlib import Path
from typing import IO, Any, Protocol

from sojourn_server.config import Config, Source, load
from sojourn_server.errors import StartupError
from sojourn_server.replay.errors import ReplayError
from sojourn_server.replay.report import Report


class Exportable(Protocol):
    """A session of the SDK."""

    def export(self, file: IO[bytes], *, children: bool) -> Any: ...


Recorded = str | os.PathLike[str] | bytes | Exportable


def replay(
    *recordings: Recorded, config: Config | Source | None = None, check: bool = True, **options: Any
) -> Report:
    """Runs recorded turns against the config, and raises AssertionError unless all are the same.

    A recording is an export's path, its bytes, or a session of the SDK. With `check=False` it only
    returns the report. The options are those of `sojourn replay`: `model`, `judge`, `judge_model`,
    `criteria`, `ignore`, `turns`, `workers`, `secrets`, `tenant`, `jobs` and `allow_skips`.
    """
    __tracebackhide__ = True
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise ReplayError("an event loop is running: await replay_async instead")
    report = asyncio.run(replay_async(*recordings, config=config, check=False, **options))
    return _checked(report) if check else report


async def replay_async(
    *recordings: Recorded, config: Config | Source | None = None, check: bool = True, **options: Any
) -> Report:
    """As `replay`, on the running loop."""
    __tracebackhide__ = True
    # This is imported late, so that a test of the model alone need not load the server.
    from sojourn_server.replay import run

    chosen = run.Options(**options)
    try:
        loaded = config if isinstance(config, Config) else load(config)
    except StartupError as error:
        raise ReplayError(str(error)) from None
    sessions = [await run.read(*await _opened(each)) for each in recordings]
    report = await run.replay(sessions, loaded, chosen)
    return _checked(report) if check else report


async def _opened(recorded: Recorded) -> tuple[Path | IO[bytes], str]:
    if isinstance(recorded, str | os.PathLike):
        return Path(recorded), str(recorded)
    if isinstance(recorded, bytes):
        return io.BytesIO(recorded), "the recording"
    file = io.BytesIO()
    if inspect.iscoroutinefunction(recorded.export):
        await recorded.export(file, children=False)
    else:
        await asyncio.to_thread(recorded.export, file, children=False)
    file.seek(0)
    return file, "the session"


def _checked(report: Report) -> Report:
    __tracebackhide__ = True
    if not report.passed:
        raise AssertionError(f"the replay did not pass\n{report}")
    return report
