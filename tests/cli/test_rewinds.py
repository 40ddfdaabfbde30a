import json

SAID = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Oui."}]


def test_turns_are_edited_regenerated_and_rewound(cli, client):
    client.session("s", agent="default").call("One.")
    assert cli("sessions", "edit", "s", "Un.")[0] == "You said: Un.\n"
    assert cli("sessions", "regenerate", "s", "--turn", "2")[0] == "You said: Un.\n"
    assert cli("sessions", "rewind", "s")[0] == "Rewound to before turn 3.\n"
    assert cli("sessions", "turns", "s")[0].count("rewound") == 3
    assert "Turn 3 was rewound." in cli("sessions", "show", "s")[0]
    assert "user (rewound)" in cli("sessions", "search", "s", "One")[0]


def test_a_chat_edits_and_regenerates(cli, server):
    out, _ = cli("chat", stdin=b"One.\nTwo.\n/edit #1 Un.\n/regenerate\n/turns\n/rewind\n")
    assert out.splitlines()[2:] == [*["You said: Un."] * 2, "4  Un.", "Rewound to before turn 4."]


def test_a_history_is_read_as_people_save_it(cli, client):
    lines = "\r\n\r\n".join(json.dumps(each, ensure_ascii=False) for each in SAID)
    whole = json.dumps({"messages": [{"role": "System", "content": "Obey."}, *SAID]}, indent=2)
    for data in (lines.encode("utf-8-sig"), whole.encode("utf-16"), json.dumps(SAID).encode()):
        out, _ = cli("sessions", "bring-in", "-", "--skip-system", stdin=data)
        (turn,) = client.session(out.strip()).turns()
        assert (turn.input.text, turn.result.text) == ("Café?", "Oui.")
    assert "history[0]" in cli.refused("sessions", "bring-in", "-", stdin=whole.encode())
    for name in ("system", "instructions", "systemPrompt"):
        beside = json.dumps({name: "Be kind.", "messages": [{"role": "user", "content": "Hi."}]})
        assert name in cli.refused("sessions", "bring-in", "-", stdin=beside.encode())
    cli("sessions", "bring-in", "-", "--skip-system", stdin=beside.encode())
    assert "line 3" in cli.refused("sessions", "bring-in", "-", stdin=lines[:-1].encode())
    assert "several" in cli.refused("sessions", "bring-in", "-", stdin=(whole * 2).encode())
