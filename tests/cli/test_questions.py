"""Questions and reviews, asked inline and answered from outside."""

import json

import click
import pytest

from sojourn_server.cli.forms import Form
from sojourn_server.testing import Call, Gate, Reply
from tests.cli.support import REFUND, Terminal

SCHEMA = {
    "type": "object",
    "required": ["count", "size"],
    "properties": {
        "count": {"type": "integer", "minimum": 1, "title": "How many"},
        "size": {"type": "string", "enum": ["s", "l"], "enumNames": ["Small", "Large"]},
        "gift": {"type": "boolean", "default": False},
        "note": {"type": "string"},
    },
}
ORDER = f"""
from sojourn import Context, v1 as pb

async def order(context: Context) -> str:
    question = pb.QuestionWait(text="What will it be?", schema_json={json.dumps(SCHEMA)!r})
    return (await context.line.ask(question)).answer
"""
TOOLS = (
    REFUND.replace('["refund"]', '["refund", "ask_user", "order"]')
    + """
    [tools.order]
    python = "cli_shop:order"
    [workflows.sell.steps.pick]
    participant = "default"
    task = "Sell."
"""
)
ASK = Call("ask_user", {"question": "Which \x1b[2Jcolour?", "choices": ["Red", "Blue"]})
PAY = Call("refund", {"amount": 5})


@pytest.fixture
def cli(cli):
    shop = cli.folder / "cli_shop.py"
    shop.write_text(shop.read_text() + ORDER)
    cli.configure(TOOLS)
    return cli


def told(model):
    return [request.results[-1].text for request in model.requests if request.results]


def test_a_number_picks_a_choice_and_any_text_is_an_answer(cli, server, model):
    numbers = Call("ask_user", {"question": "How many?", "choices": ["2", "3"]})
    model.add(ASK, "A.", ASK, "B.", numbers, "C.", ASK, "D.")
    lines = b"Go.\n2\nGo.\n\n/usage\nno, green\nGo.\n2\nGo.\n/decline\n"
    _, err = cli("chat", stdin=lines)
    assert told(model) == ["Blue", "no, green", "2", "The user declined to answer."]
    assert "? Which \\x1b[2Jcolour?\n  1. Red\n  2. Blue\n" in err
    assert "> Blue\n" in err and "Declined." in err


def test_a_form_is_asked_field_by_field(cli, server, model):
    model.add(Call("order", {}), "Done.")
    with Terminal(cli) as terminal:
        terminal.type("Go.\r")
        for shown, typed in [
            ("How many (integer)", "0"),
            ("less than the minimum", "3"),
            ("2. Large", "2"),
            ("gift (y or n, an empty line gives false)", "y"),
            ("note (text, an empty line skips it)", ""),
        ]:
            terminal.expect(shown)
            terminal.type(f"{typed}\r")
        terminal.expect("Done.\r")
        terminal.quit()
    assert json.loads(told(model)[0]) == {"count": 3, "size": "l", "gift": True}


@pytest.mark.parametrize(
    ("field", "line", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "no", "no"),
        ({"type": "number"}, " 2.5 ", 2.5),
        ({"type": "boolean"}, "No", False),
        ({"type": "integer", "default": 4}, "", 4),
        ({"enum": [2, 3, 4]}, "2", 2),
        ({"oneOf": [{"const": "r", "title": "Red"}, {"const": "b", "title": "Blue"}]}, "Blue", "b"),
        ({"type": "array", "items": {"enum": ["a", "b", "c"]}}, "1, c", ["a", "c"]),
        ({"type": "array", "items": {"type": "integer"}}, "1, 2", [1, 2]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"$ref": "#/$defs/Size"}, "2", "large"),
        ({"type": "object"}, '{"a": 1}', {"a": 1}),
        (True, "anything", "anything"),
    ],
)
def test_a_field_is_read_as_its_schema_says(field, line, value):
    schema = {"properties": {"it": field}, "$defs": {"Size": {"enum": ["small", "large"]}}}
    form = Form(json.dumps(schema))
    assert form.prompt()[0].startswith("it (")
    form.take(line)
    assert json.loads(form.answer) == {"it": value}


def test_a_form_without_fields_is_a_confirmation():
    form = Form('{"type": "object", "properties": {}}')
    for line in ("", "n"):
        with pytest.raises(click.ClickException):
            form.take(line)
    form.take("y")
    assert form.answer == "{}"


def test_a_background_calls_form_takes_only_lines_that_begin_with_answer(cli, model):
    cli.configure(TOOLS.replace(':order"', ':order"\nbackground = true'))
    model.add(Call("order", {}), Reply(["Ordering."], hold=(gate := Gate())), "Nine.", "Ordered.")
    with Terminal(cli) as terminal:
        terminal.type("Go.\r")
        terminal.expect("order waits in the background.")
        gate.open()
        terminal.expect("Ordering.\r")
        terminal.type("/answer 3\r/answer Small\r/answer\r")
        terminal.expect("an empty line skips it")
        terminal.type("When do you open?\r")
        terminal.expect("Nine.")
        terminal.type("/answer Hurry\r")
        terminal.expect("Ordered.\r")
        terminal.quit()
    assert (
        '{"count": 3, "size": "s", "gift": false, "note": "Hurry"}'
        in model.requests[-1].results[-1].text
    )


def test_a_question_is_listed_and_answered_from_outside(cli, model):
    model.add(ASK, ASK, "Done.")
    _, err = cli("run", "--session", "s", "--agent", "default", "Go.", status=3)
    assert "2. Blue" in err
    wait_id = err.partition("sojourn reviews answer|decline s ")[2].strip()
    assert f"s  {wait_id}  question" in (listed := cli("reviews")[0])
    assert "  Which \\x1b[2Jcolour?\n  1. Red\n" in listed
    assert "questions     Which" in cli("sessions", "show", "s")[0]
    cli("reviews", "answer", "s", wait_id, "1")
    assert cli("reviews", "decline", "s")[0] == "Done.\n"
    assert told(model) == ["Red", "The user declined to answer."]


def test_a_workflows_question_is_asked_on_its_board(cli, server, model):
    model.add(ASK, "Sold.")
    with Terminal(cli, "sell", command=("workflows", "run")) as terminal:
        terminal.expect("2. Blue")
        terminal.type("2\r")
        terminal.expect("Sold.")
    assert told(model) == ["Blue"]


def test_a_no_denies_however_its_comment_is_set_off(cli, server, model):
    lines = ["no, too much", "No. too much", "n: too much", "NO - too much", "n too much", "No!"]
    model.add(*[PAY, "Sorry."] * len(lines))
    cli("chat", stdin="".join(f"Refund me.\n{line}\n" for line in lines).encode())
    denial = "Not run: a reviewer denied it."
    assert told(model) == [f"{denial} too much"] * 5 + [denial]


def test_a_yes_and_a_no_can_be_said_as_people_say_them(cli, server, model):
    lines = ["Yes, please.", "OK", "approved", "no thanks", "no too much", "Reject: too much"]
    model.add(*[PAY, "Well."] * len(lines))
    cli("chat", stdin="".join(f"Refund me.\n{line}\n" for line in lines).encode())
    denial = "Not run: a reviewer denied it."
    assert len(cli.refunds) == 3
    assert told(model)[3:] == [denial, f"{denial} too much", f"{denial} too much"]


def test_a_line_that_is_no_answer_leaves_the_review_pending(cli, client, model):
    model.add(PAY, "Very well.")
    session = ("--session", "s", "--agent", "default")
    lines = b"Refund me.\nyes, but later\nno problem\nnothing\nwhat is this?\n"
    assert cli("chat", *session, stdin=lines, status=1)[1].count("nothing was sent") == 4
    assert (len(client.session("s").reviews()), len(model.requests)) == (1, 1)
    assert "Withdrawn." in cli("chat", *session, stdin=b"steer: Forget it.\n")[1]
    assert (model.requests[-1].text, cli.refunds) == ("Forget it.", [])
