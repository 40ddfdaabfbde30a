"""Asks each model of a config for a word, with the options that its agents would send."""

from collections.abc import Iterator

from msgspec.structs import replace

from sojourn import v1 as pb
from sojourn_server.config import Agent, Config, provider_of
from sojourn_server.core.context.prompt import Entry, Prompt
from sojourn_server.core.session.spec import configured_spec
from sojourn_server.hooks import Context
from sojourn_server.models import Models, Unseen

_TIMEOUT = 60
# Some providers refuse a lower output limit.
_TOKENS = 16


def model_trials(config: Config) -> dict[str, Prompt]:
    """Gives each distinct request under its subject. None offers a provider's own tools."""
    trials: dict[str, Prompt] = {}
    seen = []
    for name, agent, model in _users(config):
        provider = config.providers[provider_of(model)]
        profile = configured_spec(name, replace(agent, model=model)).profile
        # It would be refused in a request that has no tools.
        profile.ClearField("tool_choice")
        bodies = list(filter(None, agent.layers(model, {})))
        # An option such as a budget for thinking may rule out so low a limit.
        if not (bodies or provider.extra_body or agent.reasoning_effort):
            profile.max_output_tokens = _TOKENS
        if (profile, bodies) not in seen:
            seen.append((profile, bodies))
            tenant = (agent.tenants or provider.tenants or ["default"])[0]
            subject = f"model {model}"
            trials[f"{subject} of {name}" if subject in trials else subject] = Prompt(
                profile,
                "",
                [Entry(pb.Input(text="Say OK."))],
                settings=agent,
                context=Context("", tenant, name, 0, {}),
            )
    return trials


def _users(config: Config) -> Iterator[tuple[str, Agent, str]]:
    for name, agent in config.agents.items():
        yield from ((name, agent, model) for model in (agent.model, *agent.fallback_models))
    for name, check in config.checks.items():
        if provider_of(check.judge) in config.providers:
            yield name, Agent(model=check.judge), check.judge


async def ask(config: Config, prompt: Prompt) -> str:
    provider = config.providers[name := provider_of(model := prompt.profile.model)]
    models = Models({name: replace(provider, retries=0, timeout=min(provider.timeout, _TIMEOUT))})
    try:
        await models.complete(prompt, Unseen())
        await models.windows.learn(model, prompt.context)
    finally:
        await models.close()
    window = models.windows.known.get(model) or models.windows.known.get(name)
    return f"it answers, and its window is {window} tokens" if window else "it answers"
