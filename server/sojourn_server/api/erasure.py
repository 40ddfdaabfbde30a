"""The RPCs that erase a user's data, or one message."""

from sojourn import v1 as pb
from sojourn_server.background import finished
from sojourn_server.core import checks
from sojourn_server.core.authority import Actor
from sojourn_server.engine.purge import Purger
from sojourn_server.engine.redaction import Redactor
from sojourn_server.errors import invalid


class Erasures:
    def __init__(self, purger: Purger, redactor: Redactor) -> None:
        self._purger = purger
        self._redactor = redactor

    async def erase(self, actor: Actor, request: pb.EraseRequest) -> pb.EraseResponse:
        label = request.label
        if request.owner:
            checks.check_name("owner", request.owner)
        elif label.key and label.value:
            checks.check_metadata({label.key: label.value})
        else:
            raise invalid("owner or label", "is required, and a label needs a key and a value")
        return await finished(self._purger.purge(actor.tenant, request))

    async def redact_message(
        self, actor: Actor, request: pb.RedactMessageRequest
    ) -> pb.RedactMessageResponse:
        if not request.seq:
            raise invalid("seq", "is required")
        return await finished(self._redactor.redact(actor.tenant, request.session_id, request.seq))
