"""Opens and reads workflow instances."""

from collections.abc import Callable

from sojourn import v1 as pb
from sojourn_server.config import Config
from sojourn_server.config.tenancy import for_tenant
from sojourn_server.core import checks, inputs, schemas, views
from sojourn_server.core.authority import Actor
from sojourn_server.core.workflows import definitions
from sojourn_server.engine.host import Host
from sojourn_server.engine.parcels import sealed, without_secrets
from sojourn_server.errors import Code, Fault, already_exists, invalid
from sojourn_server.providers import Bindings, ProviderRefused, ProviderUnavailable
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
            pins = await self._pins(config, definition)
            opening = inputs.OpenWorkflow(actor, request, definition, pins)
        opening.secrets = secrets
        session = self._host.session_or_new(actor.tenant, request.session_id)
        return pb.StartWorkflowResponse(workflow=await session.ask(opening))

    def _check_input(self, config: Config, request: pb.StartWorkflowRequest) -> None:
        checks.check_metadata(request.metadata)
        schemas.check_json("input_json", request.input_json)
        schema_json = schemas.as_json(config.workflows[request.name].input_schema)
        if problem := schemas.problem_with(request.input_json or "null", schema_json):
            raise invalid("input_json", f"does not fit the workflow's input_schema: {problem}")

    async def _pins(self, config: Config, definition: pb.WorkflowDefinition) -> list[pb.Pin]:
        """Asks the providers before anything is written, so hanging up leaves nothing."""
        workflow, steps = config.workflows[definition.name], definition.steps
        wanted = [(step.participant, check) for step in steps for check in step.checks]
        wanted += [("", each.evidence) for step in steps for each in step.inputs if each.evidence]
        pins: dict[tuple[str, str], pb.Pin] = {}
        # The list grows as it is walked, by what each check requires.
        for participant, name in wanted:
            if (participant, name) in pins:
                continue
            settings = (workflow.participant(participant) if participant else workflow).settings
            try:
                pin = await self._bindings.pin(name, settings.get(name, {}))
            except ProviderRefused as error:
                raise Fault(Code.FAILED_PRECONDITION, "PROVIDER_REFUSED", str(error)) from None
            except ProviderUnavailable as error:
                raise Fault(Code.FAILED_PRECONDITION, "PROVIDER_MISSING", str(error)) from None
            pin.participant, pins[participant, name] = participant, pin
            wanted += [(participant, required) for required in pin.requires]
            if check := config.checks.get(name):
                pin.evidence.extend(dict.fromkeys(check.evidence))
                wanted += [("", evidence) for evidence in pin.evidence]
        return list(pins.values())

    async def get_workflow(
        self, actor: Actor, request: pb.GetWorkflowRequest
    ) -> pb.GetWorkflowResponse:
        _, state = await self._store.read(actor.tenant, request.session_id)
        if state.workflow is None:
            message = f"the session {quoted(request.session_id)} is not a workflow"
            raise Fault(Code.NOT_FOUND, "WORKFLOW_NOT_FOUND", message)
        return pb.GetWorkflowResponse(workflow=views.workflow_view(request.session_id, state))
