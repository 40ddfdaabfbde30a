"""Where a context is cut for a summary."""

import itertools

from sojourn import v1 as pb
from sojourn_server.core.context.messages import cut_point, estimate

USER = pb.Input(text="u" * 300)
ANSWER = pb.AssistantMessage(text="a" * 300)
CALLS = pb.AssistantMessage(tool_calls=[pb.ToolCall(name="look", arguments_json="{}")] * 2)
RESULT = pb.ToolResult(content="r" * 300)


def test_as_much_remains_as_fits():
    messages, pair = [USER, ANSWER] * 3, estimate(USER) + estimate(ANSWER)
    assert cut_point(messages, 0) == 6
    assert cut_point(messages, pair - 1) == 5
    assert cut_point(messages, pair) == 4


def test_what_the_user_has_just_said_remains_however_large():
    assert cut_point([USER, ANSWER, USER, USER], 0) == 2
    assert cut_point([USER, USER], 0) == 0


def test_something_is_summarised_even_if_everything_fits():
    assert cut_point([USER, ANSWER, USER], 10**6) == 1


def test_no_budget_parts_a_result_from_its_call():
    for parts in itertools.product([[USER], [ANSWER], [CALLS, RESULT, RESULT]], repeat=4):
        messages = [USER, *itertools.chain(*parts)]
        for keep_tokens in range(0, 1000, 50):
            assert messages[cut_point(messages, keep_tokens) :][:1] != [RESULT]
