"""AsyncWorkflow, whose methods the blocking `sojourn.Workflow` also runs."""

import contextlib
import time
from collections.abc import AsyncGenerator
from typing import Any

import grpc

from sojourn import v1 as pb
from sojourn._errors import SojournError, TurnFailedError, WorkflowFailedError
from sojourn._link import Link
from sojourn._messages import Secrets, build
from sojourn._session.waits import Waits
from sojourn._turn import AsyncStream, Follower, FollowOptions
from sojourn.durations import Duration

_LEAST_GAP = 0.05


class AsyncWorkflow(Waits):
    """An instance of a workflow, from `AsyncClient.start_workflow` or `AsyncClient.workflow`."""

    def __repr__(self) -> str:
        return f"AsyncWorkflow({self.id!r})"

    async def info(self) -> pb.Workflow:
        """Returns the instance's steps with their attempts, its waits and its result."""
        remote = self._remote
        workflow: pb.Workflow = (await remote.ask("GetWorkflow")).workflow
        await remote.restore_waits(workflow)
        if workflow.clipped and workflow.HasField("result"):
            ending = await remote.ending(_turn_of(workflow), workflow.last_seq)
            workflow.result.CopyFrom(ending.turn_finished.result)
        return workflow

    async def wait(
        self, *, output: type[Any] | None = None, timeout: Duration | None = None
    ) -> Any:
        """Waits for the end, through reviews and pauses, and returns the output.

        That is JSON, or an instance of the Pydantic model `output`. An instance that fails or is
        cancelled raises WorkflowFailedError. After `timeout`, DeadlineExceededError is
        raised, and the work goes on.
        """
        turn = _turn_of((await self._remote.ask("GetWorkflow")).workflow)
        options = FollowOptions(timeout=timeout, until_done=True)
        follower = Follower(self._remote, None, turn, output, options)
        try:
            reply = await AsyncStream[Any](follower).finish()
        except TurnFailedError as error:
            raise await self._failed(error) from error.__cause__
        if reply.status == "cancelled":
            cancelled = SojournError("the workflow was cancelled", "CANCELLED")
            cancelled.code = grpc.StatusCode.CANCELLED
            raise await self._failed(cancelled)
        return reply.output

    async def _failed(self, cause: SojournError) -> WorkflowFailedError:
        error = WorkflowFailedError(cause.message, cause.reason, cause.retry_delay)
        error.code, error.workflow = cause.code, await self.info()
        error.provider_request_id = cause.provider_request_id
        return error

    async def follow(self) -> AsyncGenerator[pb.Workflow, None]:
        """Yields the instance now and after changes, the last time with its `result`.

        Changes that come close together are seen as one.
        """
        workflow = await self.info()
        yield workflow
        with contextlib.closing(Link(self._remote, workflow.last_seq)) as link:
            while not workflow.HasField("result"):
                while (link.cursor or 0) <= workflow.last_seq:
                    await link.read()
                began = time.monotonic()
                workflow = await self.info()
                # A larger instance takes longer to read, so it is read less often.
                rest = max(_LEAST_GAP, 4 * (time.monotonic() - began))
                yield workflow
                if not workflow.HasField("result"):
                    await self._remote.connection.io.sleep(min(rest, 1))

    async def steer(self, step: str, text: str, *, command_id: str | None = None) -> None:
        """Gives a step's participant a message. An answer that awaits its checks is set aside."""
        steer = build(pb.SteerParticipantCommand, step=step, text=text)
        await self._remote.submit(command_id, steer_participant=steer)

    async def replace(self, step: str, *, command_id: str | None = None) -> None:
        """Cancels a step's participant, and gives the step to a fresh one."""
        replace = build(pb.ReplaceParticipantCommand, step=step)
        await self._remote.submit(command_id, replace_participant=replace)

    async def cancel(self) -> None:
        """Ends the instance, and stops its participants and providers."""
        turn = _turn_of((await self._remote.ask("GetWorkflow")).workflow)
        await self._remote.submit(cancel=pb.CancelCommand(turn=turn))

    async def retry(self, *, command_id: str | None = None, secrets: Secrets = None) -> None:
        """Goes on from the steps and items that failed, and keeps all that has completed.

        It returns at once. `wait` then gives the output.
        """
        retry = pb.RetryWorkflowCommand()
        await self._remote.submit(command_id, secrets=secrets, retry_workflow=retry)


def _turn_of(workflow: pb.Workflow) -> int:
    """A server of release 0.1.0 does not say, and always runs an instance in the first turn."""
    return workflow.turn or 1
