"""Makes one of the core's functions raise, as a bug in it would."""

import contextlib
import sys
import types

from sojourn_server.core.input import Later

_MOST_IN_A_ROUND = 1000


class Injected(Exception):
    pass


class Hung(BaseException):
    """The fault boundary cannot catch this one."""


class Injection:
    """It acts only on the rounds of a storm, so checkers and the calm see a sound core."""

    def __init__(self, *, persistent=False, after=False, may_escape=False, start=0):
        self.persistent, self.after, self.may_escape = persistent, after, may_escape
        self.start = start  # the first action of the storm that it affects
        self.count = 0
        self.culprits = []
        """For each exception of the latest round, the input being decided or None."""
        self.over = False
        self.live = False

    @contextlib.contextmanager
    def armed(self, action):
        self.live, self.culprits = action >= self.start and not self.over, []
        try:
            yield
        finally:
            self.live = False

    def applies(self):
        """A bug is deterministic, so an event that was folded once is folded again by an undo."""
        return self.live and not any(frame.f_code.co_name == "undo" for frame in _stack())

    def call(self, real, *args, **kwargs):
        if (self.count and not self.persistent) or not self.applies():
            return real(*args, **kwargs)
        if self.after:
            # A refusal does not save it, since the bug may lie on that path too.
            with contextlib.suppress(Exception):
                real(*args, **kwargs)
        self.count += 1
        self.culprits.append(_input_being_decided(args))
        raise Hung if len(self.culprits) > _MOST_IN_A_ROUND else Injected(real.__qualname__)


def _stack():
    frame = sys._getframe(1)
    while frame and frame.f_code.co_qualname != "Session.round":
        yield frame
        frame = frame.f_back


def _input_being_decided(args):
    holder = "Machine.decide" if isinstance(args[0], Later) else "Machine._answer"
    return next((f.f_locals["item"] for f in _stack() if f.f_code.co_qualname == holder), None)


def _detour(*args, _hook, _real, **kwargs):
    return _hook(_real, *args, **kwargs)


@contextlib.contextmanager
def intercepted(function, hook):
    """Sends each call to `hook(real, ...)`. The code is swapped, so tables and imports follow."""
    real = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    real.__kwdefaults__ = function.__kwdefaults__
    function.__code__, function.__kwdefaults__ = _detour.__code__, {"_hook": hook, "_real": real}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = real.__code__, real.__kwdefaults__
