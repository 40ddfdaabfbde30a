"""Opens and reads workflow instances."""

from collections.abc import Callable

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.config.tenancy import for_tenant
from sojourn_server.core import checks, inputs, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.workflows import definitions
from sojourn_server.engine.host import Host
from sojourn_server.engine.parcels import sealed, without_secrets
from sojourn_server.errors import Code, Fault, already_exists
from sojourn_server.providers import Bindings
from sojourn_server.providers.pinning import pins_for
from sojourn_server.slices import sliced
from sojourn_server.store import Store
from sojourn_server.text import quoted


class Workflows:
    def __init__(
        self, config: Callable[[], Config], host: Host, store: Store, bindings: Bindings
    ) -> None:
        self._config = config
        self._host = host
        self._store = store
        self._bindings = bindings

    async def start_workflow(
        self, actor: Actor, request: pb.StartWorkflowRequest
    ) -> pb.StartWorkflowResponse:
        checks.check_name("session_id", request.session_id, required=False)
        secrets, request = sealed(request.secrets), without_secrets(request)
        stored, deleted = await self._store.directory.find(actor.tenant, request.session_id)
        if deleted:
            raise already_exists(request.session_id)
        opening = inputs.OpenWorkflow(actor, request)
        if stored is None:
            config = for_tenant(self._config(), actor.tenant)
            definition = definitions.configured(config, request.name)
            await sliced(self._check_input, config, request)
            pins = await pins_for(self._bindings, config, definition)
            opening = inputs.OpenWorkflow(actor, request, definition, pins)
        opening.secrets = secrets
        session = self._host.session_or_new(actor.tenant, request.session_id)
        return pb.StartWorkflowResponse(workflow=await session.ask(opening))

    def _check_input(self, config: Config, request: pb.StartWorkflowRequest) -> None:
        checks.check_metadata(request.metadata)
        definitions.check_input("input_json", config.workflows[request.name], request.input_json)

    async def get_workflow(
        self, actor: Actor, request: pb.GetWorkflowRequest
    ) -> pb.GetWorkflowResponse:
        _, state = await self._store.read(actor.tenant, request.session_id)
        if state.workflow is None:
            message = f"the session {quoted(request.session_id)} is not a workflow"
            raise Fault(Code.NOT_FOUND, "WORKFLOW_NOT_FOUND", message)
        return pb.GetWorkflowResponse(workflow=views.workflow_view(request.session_id, state))
