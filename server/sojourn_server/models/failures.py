"""Reads what a provider says went wrong, and names the kind of failure that it is."""

import contextlib
import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from sojourn import v1 as pb
from sojourn_server.config.providers import Provider
from sojourn_server.errors import Code
from sojourn_server.models.prompt import (
    ModelError,
    Overflow,
    PolicyStop,
    Rejected,
    Transient,
    Unanswered,
)

_OVERFLOW = (
    r"context_length_exceeded|exceed_context_size|too_many_prompt_tokens|context_window_exceeded"
    r"|exceeds? (the )?(available |model's )?context (window|size|limit|length)"
    r"|maximum (context|prompt|model) length|(prompt|input) (is )?too long"
    r"|too large for model with|reduce the length of the messages"
    r"|input token count.{0,40}exceeds the maximum|context length of only"
    r"|`inputs`.{0,40}must (be <=|have less than)"
)
_WINDOW = (
    r"(?:n_ctx |length is |length of (?:only )?|model with | > | <= |allowed \(|context size \()"
    r"(\d{3,9})"
)
_QUOTA = (
    r"insufficient_quota|credit.balance|spend_limit_|usage_limit_exceeded|billing_error"
    r"|insufficient (balance|credits)"
)
_BAD_KEY = r"authentication_error|(invalid|incorrect).(x-)?api.key|api.key.(not valid|invalid)"
_NO_MODEL = (
    r"model_not_found|model_decommissioned|(invalid|unknown).model\b|not a valid model"
    r"|\bmodel:? (\S+ )?(does |is |was )?not (exist|found)"
)
# These errors quote the model's output, which no guard has seen, so they are never passed on.
_BAD_OUTPUT = (
    r"tool_use_failed|json_validate_failed|output_parse_failed|failed_generation"
    r"|error parsing tool call|failed to parse (input at pos|tool call)"
    r"|schema_enforcement_failed"
)
# These refuse the content, whatever their status. They count as rejections, because content that
# stayed in the context would fail every later turn.
_BAD_CONTENT = r"support image|image input|(load|process|decode) image|'rs_"
# A policy stop withdraws content with no probe, so only what cannot be about the account counts:
# these codes, or these words where no account is named. Any other wording is decided by evidence.
_POLICY_CODES = (
    r"(\w*content|bio|cyber|misalignment|safety|usage)_policy(_violation)?|content_filter(ed)?"
    r"|responsibleaipolicyviolation|data_?inspection_?failed|prohibited_content|moderation_blocked"
)
_POLICY_WORDS = (
    r"\b(prompt|input|output|request|response|content|message|image) (was |is |has been )?"
    r"(flagged|(blocked|filtered|rejected|refused|stopped|violates)\b.{0,80}"
    r"(safety|moderation|content.filter|(content|usage)( management)? polic))"
)
_ACCOUNT = r"\b(account|organi[sz]ation|workspace|project|key|billing|subscription|region)"
_SAID = " It said"
_DELAY = r"(?:retry|try again) (?:in|after) ((?:\d{1,9}(?:\.\d{1,9})? ?(?:ms|[smh]))+)"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DAY = 86_400
# These say that the provider is down or busy. Other passing failures are of the model's reply.
_OUTAGES = frozenset(
    {"PROVIDER_UNREACHABLE", "PROVIDER_DROPPED", "PROVIDER_STALLED", "PROVIDER_ERROR"}
    | {"PROVIDER_RATE_LIMITED", "CREDENTIALS_UNAVAILABLE"}
)
# An error inside a stream has no HTTP status, so its words imply one. The default is 500.
_STATUSES = {
    429: r"rate_limit|slow_down",
    403: r"permission_error",
    404: r"not_found_error",
    400: r"invalid_|request_too_large|bad_?request",
}
_PROFILE = {
    "temperature": r"\btemperature\b",
    "top_p": r"\btop_p\b",
    "top_k": r"\btop_k\b",
    "tool_choice": r"\btool.choice\b",
    "reasoning_effort": r"\beffort\b|reasoning_effort|budget_tokens|thinking\.type"
    r"|adaptive thinking|support (thinking|reasoning)",
    "max_output_tokens": r"\bmax_(completion_|output_)?tokens\b",
}
_SETTINGS = {
    r"max_tokens.{0,80}max_completion_tokens": 'max_tokens_field = "max_completion_tokens"',
    r"max_completion_tokens.{0,10}extra inputs": 'max_tokens_field = "max_tokens"',
    r"stream_options": "stream_options = false",
    r"/v1/responses": 'api = "openai-responses"',
}


def asked_delay(headers: Mapping[str, str]) -> float | None:
    """The seconds for which a response's headers ask to be left alone."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with contextlib.suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[header]) * unit) < math.inf:
                return seconds
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        date = parsedate_to_datetime(headers["retry-after"])
        return max(date.timestamp() - time.time(), 0)
    return None


class ProviderError(Exception):
    """A failure in the provider's own words: an error body, or an error inside a stream."""

    def __init__(
        self, body: Any, status: int = 0, headers: Mapping[str, str] | None = None
    ) -> None:
        self.status = status
        self.headers = headers or {}
        self.message = ""
        self._labels: list[str] = []
        self._implied_status = 0
        self._request_id = ""
        self._gather(body, depth=0)
        # Only the start of the message is matched, because a validation error may go on to quote
        # the request, which can hold any words.
        self._words = " ".join((*self._labels, self.message[:600]))

    def says(self, pattern: str) -> re.Match[str] | None:
        return re.search(pattern, self._words, re.IGNORECASE | re.DOTALL)

    @property
    def retry_after(self) -> float | None:
        if (seconds := asked_delay(self.headers)) is not None:
            return seconds
        if said := self.says(_DELAY):
            parts = re.findall(r"([\d.]+) ?(ms|[smh])", said[1].lower())
            return sum(float(number) * _SECONDS[unit] for number, unit in parts)
        return None

    def classify(self, provider: Provider, profile: pb.Profile) -> ModelError:
        failure = self._kind(provider, profile)
        told = self.headers.get("x-should-retry")
        if told == "false" and isinstance(failure, Transient):
            failure = recast(failure, ModelError)
        elif told == "true" and not isinstance(failure, PolicyStop):
            failure = recast(failure, Transient)
        failure.status = self.status
        failure.retry_delay = min(self.retry_after or 0, _DAY) if is_outage(failure) else 0
        failure.request_id = self._request_id
        return failure

    def _kind(self, provider: Provider, profile: pb.Profile) -> ModelError:
        labelled = (status for status, pattern in _STATUSES.items() if self.says(pattern))
        status = self.status or self._implied_status or next(labelled, 500)
        if self.says(_BAD_OUTPUT):
            problem = "The model wrote a tool call or an answer that its provider could not parse."
            return Transient(Code.UNAVAILABLE, "MALFORMED_REPLY", problem)
        if self._is_policy_stop(status):
            problem = "The provider's safety rules stopped the request."
            return PolicyStop(Code.PERMISSION_DENIED, "REFUSED", self._quote(problem))
        if status == 402 or self.says(_QUOTA):
            problem = "The account is out of credit or quota: see the provider's billing."
            return ModelError(Code.RESOURCE_EXHAUSTED, "QUOTA_EXHAUSTED", self._quote(problem))
        if self._exceeds_allowance() or (status != 429 and self.says(_OVERFLOW)):
            return self._overflow(profile)
        if status == 401 or self.says(_BAD_KEY):
            variable = provider.api_key_env
            remedy = f"check {variable}" if variable else "set api_key_env for this provider"
            if provider.api_key is not None:
                remedy = "check what its api_key function returns"
            elif provider.in_cloud:
                remedy = (
                    f"check {variable + ', or ' if variable else ''}the server's cloud identity"
                )
            problem = f"The provider wants a valid API key: {remedy}."
            return ModelError(Code.UNAUTHENTICATED, "BAD_API_KEY", self._quote(problem))
        if self.says(_NO_MODEL) or (status == 404 and not self.says(_BAD_CONTENT)):
            problem = "The provider has no such model: check its name, and the base_url."
            return ModelError(Code.NOT_FOUND, "MODEL_NOT_FOUND", self._quote(problem))
        if status in (400, 413, 415, 422) or self.says(_BAD_CONTENT):
            return self._refusal(profile)
        return self._by_status(status)

    def _is_policy_stop(self, status: int) -> bool:
        if any(re.fullmatch(_POLICY_CODES, label, re.IGNORECASE) for label in self._labels):
            return True
        refusal = not self.status or status in (400, 403, 422, 451)
        return refusal and bool(self.says(_POLICY_WORDS)) and not self.says(_ACCOUNT)

    def _overflow(self, profile: pb.Profile) -> ModelError:
        window = int(said[1]) if (said := self.says(_WINDOW)) else 0
        if 0 < window <= profile.max_output_tokens:
            return self._profile_refused("max_output_tokens")
        problem = "The conversation does not fit the model's context window."
        overflow = Overflow(Code.OUT_OF_RANGE, "CONTEXT_OVERFLOW", self._quote(problem))
        overflow.window = window
        return overflow

    def _profile_refused(self, name: str) -> ModelError:
        problem = f"The model refuses this value of {name}: change it in the profile."
        return ModelError(Code.INVALID_ARGUMENT, "PROFILE_REFUSED", self._quote(problem))

    def _exceeds_allowance(self) -> bool:
        """One request that is above the limit for a whole minute can never pass."""
        sizes = self.says(r"limit:? (\d{1,12})\b.{0,40}requested:? ~?(\d{1,12})")
        return bool(sizes and int(sizes[2]) > int(sizes[1]) and self.says("token"))

    def _refusal(self, profile: pb.Profile) -> ModelError:
        """Classifies a refusal. Only one that may be the conversation's fault is Rejected."""
        for pattern, setting in _SETTINGS.items():
            if self.says(pattern):
                problem = f"The provider needs `{setting}` in its section of the config."
                return misconfigured(self._quote(problem))
        # The output limit always counts as sent, because Anthropic's dialect supplies a default.
        sent = {"max_output_tokens", *(field.name for field, _ in profile.ListFields())}
        for name, pattern in _PROFILE.items():
            if name in sent and self.says(pattern):
                return self._profile_refused(name)
        problem = "The provider refused the request."
        return Rejected(Code.INVALID_ARGUMENT, "REQUEST_REJECTED", self._quote(problem))

    def _by_status(self, status: int) -> ModelError:
        if status == 403:
            problem = "The provider denied access: check what the API key may use."
            return ModelError(Code.PERMISSION_DENIED, "ACCESS_DENIED", self._quote(problem))
        if status == 429:
            problem = "The provider is limiting requests: try later, or lower max_concurrent."
            return Transient(Code.RESOURCE_EXHAUSTED, "PROVIDER_RATE_LIMITED", self._quote(problem))
        if status in (408, 409) or status >= 500:
            problem = "The provider failed: try again later."
            return Transient(Code.UNAVAILABLE, "PROVIDER_ERROR", self._quote(problem))
        return misconfigured(self._quote("This is no answer of a model API: check the base_url."))

    def _quote(self, problem: str) -> str:
        status = f" (HTTP {self.status})" if self.status else ""
        if not self.message:
            return f"{problem.removesuffix('.')}{status}."
        return f"{problem}{_SAID}{status}: {' '.join(self.message.split())}"

    def _gather(self, body: Any, depth: int) -> None:
        """Collects the message and the labels from any of the shapes that providers give errors."""
        if depth > 8:
            return
        if isinstance(body, bytes):
            body = body.decode(errors="replace")
        if isinstance(body, str):
            if not body.lstrip().startswith(("{", "[{", "[\n", "<")):
                self.message = f"{self.message} {body}".strip()
                return
            with contextlib.suppress(ValueError, RecursionError):
                self._gather(json.loads(body), depth + 1)
        elif isinstance(body, list):
            for item in body[:5]:
                self._gather(item, depth + 1)
        elif isinstance(body, dict):
            self._label(body)
            if isinstance(place := body.get("loc"), list):
                self._gather(".".join(map(str, place)) + ":", depth + 1)
            for key in ("message", "msg", "detail", "error", "details", "metadata", "raw"):
                self._gather(body.get(key), depth + 1)

    def _label(self, body: dict[str, Any]) -> None:
        for key in ("code", "type", "param", "error_code", "status", "status_code"):
            value = body.get(key)
            if isinstance(value, str):
                self._labels.append(value[:100])
            elif isinstance(value, int) and 400 <= value < 600:
                self._implied_status = self._implied_status or value
        if isinstance(
            delay := body.get("retryDelay") or body.get("retry_after"), str | int | float
        ):
            self._labels.append(f"retry in {str(delay)[:20].removesuffix('s')}s")
        if isinstance(request_id := body.get("request_id"), str):
            self._request_id = request_id
        if "n_ctx" in body:
            self._labels.append(f"n_ctx {body['n_ctx']}")
        if "failed_generation" in body:
            self._labels.append("failed_generation")


def is_outage(failure: ModelError) -> bool:
    return isinstance(failure, Transient) and failure.reason in _OUTAGES


def is_rate_limit(failure: ModelError) -> bool:
    return failure.reason == "PROVIDER_RATE_LIMITED"


def recast(failure: ModelError, kind: type[ModelError]) -> ModelError:
    """The same failure as another kind, once more is known of its cause."""
    other = kind(failure.code, failure.reason, failure.message)
    other.model, other.request_id, other.status = failure.model, failure.request_id, failure.status
    other.taken_for = failure.taken_for
    return other


def may_be_conversation(failure: ModelError) -> bool:
    """Whether it is a refusal that a wrong pattern may have put down to the account or config."""
    if failure.reason in ("QUOTA_EXHAUSTED", "BAD_API_KEY"):
        return failure.status in (400, 403, 413, 422)
    if failure.reason == "PROVIDER_MISCONFIGURED":
        return failure.status >= 400
    unclear = ("REQUEST_REJECTED", "PROFILE_REFUSED", "MODEL_NOT_FOUND", "ACCESS_DENIED")
    return failure.reason in unclear


def is_like(failure: ModelError, other: ModelError | None) -> bool:
    """Whether it repeats a failure that seems to be passing, but that one request alone meets."""
    if other is None or not (is_outage(failure) or isinstance(failure, Unanswered)):
        return False
    return (failure.status, failure.reason) == (other.status, other.taken_for or other.reason)


def as_rejection(failure: ModelError) -> ModelError:
    """The failure once the conversation has proved its cause, less the advice that was guessed."""
    rejection = recast(failure, Rejected)
    rejection.taken_for = failure.reason
    _, said, words = failure.message.partition(_SAID)
    said = said + words or (f" (HTTP {failure.status})" if failure.status else "")
    if isinstance(failure, Unanswered):
        said = failure.message.removeprefix(f"{failure.model}:").removesuffix(": try again.") + "."
    rejection.code, rejection.reason = Code.INVALID_ARGUMENT, "REQUEST_REJECTED"
    rejection.message = f"{failure.model}: The provider refused the request.{said}"
    rejection.args = (rejection.message,)
    return rejection


def garbled() -> Transient:
    problem = "The provider sent something other than a reply: check its api and base_url."
    return Transient(Code.UNAVAILABLE, "PROVIDER_GARBLED", problem)


def misconfigured(problem: str) -> ModelError:
    return ModelError(Code.FAILED_PRECONDITION, "PROVIDER_MISCONFIGURED", problem)
