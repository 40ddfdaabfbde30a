"""Opens and reads workflow instances."""

from sojourn import v1 as pb
from sojourn_server.core import checks, definitions, lifecycle, schemas, views, workflow_commands
from sojourn_server.core.advance import advance
from sojourn_server.core.draft import Draft, digest
from sojourn_server.errors import Code, Fault, invalid
from sojourn_server.providers import ProviderRefused, ProviderUnavailable
from sojourn_server.runtime import reads
from sojourn_server.runtime.actor import Actor
from sojourn_server.runtime.faults import already_exists
from sojourn_server.runtime.host import Host
from sojourn_server.runtime.services import Services


async def start(host: Host, actor: Actor, request: pb.StartWorkflowRequest) -> pb.Workflow:
    tenant, origin, taken = actor.tenant, digest(request), False
    if request.session_id:
        checks.check_name("session_id", request.session_id)
        stored, deleted = await host.store.directory.find(tenant, request.session_id)
        if deleted:
            raise already_exists(request.session_id)
        taken = stored is not None
    definition, pins = pb.WorkflowDefinition(), list[pb.Pin]()
    if not taken:
        definition = definitions.configured(host.services.config, request.name)
        _check_input(host.services, request)
        pins = await _pins(host.services, definition)
    session = host.session_or_new(tenant, request.session_id)

    def decide(draft: Draft) -> pb.Workflow:
        if not draft.state.last_seq:
            actor.permit(draft.state, pb.Command(send=pb.SendCommand()))  # an instance is one turn
            lifecycle.create(draft, pb.AgentSpec(), request.metadata, origin)
            workflow_commands.open_workflow(draft, definition, request.input_json, pins)
            for observer in host.services.observers:
                observer.accepted(session.ref, actor, pb.Ack(turn=1))
            advance(draft)
        elif draft.state.origin != origin:
            raise already_exists(session.ref.id)
        return views.workflow_view(session.ref.id, draft.state)

    return await session.ask(decide, creates=not taken)


def _check_input(services: Services, request: pb.StartWorkflowRequest) -> None:
    checks.check_metadata(request.metadata)
    schemas.check_json("input_json", request.input_json)
    schema_json = schemas.as_json(services.config.workflows[request.name].input_schema)
    if problem := schemas.problem_with(request.input_json or "null", schema_json):
        raise invalid("input_json", f"does not fit the workflow's input_schema: {problem}")


async def _pins(services: Services, definition: pb.WorkflowDefinition) -> list[pb.Pin]:
    """Asks the providers, before anything is written. Hanging up cancels it."""
    workflow = services.config.workflows[definition.name]
    wanted = [(step.participant, check) for step in definition.steps for check in step.checks]
    wanted += [("", b.evidence) for step in definition.steps for b in step.inputs if b.evidence]
    pins: dict[tuple[str, str], pb.Pin] = {}
    for participant, name in wanted:  # which grows by what each check requires
        if (participant, name) in pins:
            continue
        settings = (workflow.participant(participant) if participant else workflow).settings
        try:
            pin = pins[participant, name] = await services.bindings.pin(
                name, settings.get(name, {})
            )
        except (ProviderRefused, ProviderUnavailable) as error:
            reason = (
                "PROVIDER_REFUSED" if isinstance(error, ProviderRefused) else "PROVIDER_MISSING"
            )
            raise Fault(Code.FAILED_PRECONDITION, reason, str(error)) from None
        pin.participant = participant
        wanted += [(participant, required) for required in pin.requires]
    return list(pins.values())


async def get(host: Host, tenant: str, session_id: str) -> pb.Workflow:
    _, state = await reads.state_of(host, tenant, session_id)
    if state.workflow is None:
        message = f"the session {checks.quoted(session_id)} is not a workflow"
        raise Fault(Code.NOT_FOUND, "WORKFLOW_NOT_FOUND", message)
    return views.workflow_view(session_id, state)
