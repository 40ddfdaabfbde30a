"""Skill folders, as people save them, and the tool that loads them."""

import os

import pytest

from sojourn_server.errors import StartupError
from sojourn_server.testing import Call, Reply
from sojourn_server.tools import Skill, Skills
from tests.acting.support import outcomes, shown, with_agent
from tests.tools.support import FAILED, call

CLEAN = "---\nname: refunds\ndescription: How to refund.\n---\n\n# Steps\n\n---\nBe kind, é.\n"
REFUNDS = Skill("refunds", "How to refund.", "# Steps\n\n---\nBe kind, é.")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path.parent


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        "\n\n" + CLEAN.replace("---\nname", "--- \nName").replace(".\n---", ".\n---\t"),
        CLEAN.replace("How to refund.", "|\n  How to\n  refund.\nmetadata:\n  version: 1"),
    ],
)
@pytest.mark.parametrize("file", ["SKILL.md", "skill.MD"])
def test_a_skill_reads_the_same_however_it_was_saved(text, file, tmp_path):
    assert dict(Skills([write(tmp_path / file, text)])) == {"refunds": REFUNDS}


def test_a_folder_may_hold_many_skills(tmp_path):
    one = write(tmp_path / "refunds/SKILL.md", CLEAN)
    write(tmp_path / "game/SKILL.md", "---\nname: 2048\ndescription: no\n---")
    write(tmp_path / "README.md", "Our skills")
    write(tmp_path / ".old/SKILL.md", CLEAN)
    lines = Skills([tmp_path, one]).catalogue().splitlines()
    assert lines[1:] == ["- 2048: no", "- refunds: How to refund."]
    assert Skills([]).catalogue() == ""


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Refunds. Use when: asked", None),
        ("Fixes ticket #12 style bugs", None),
        ("#1 choice for refunds", None),
        ("[beta] *Refunds*, {fast}", None),
        ("!important &more @you `now`", None),
        ("&more", None),
        ('"Refund" or "return": use this', None),
        ("'Tis for refunds", None),
        ("> 30 days: refuse", None),
        ("Use when:\n  - asked: yes\n  - told", "Use when: - asked: yes - told"),
        ("\n  Use when: asked", "Use when: asked"),
        ("Refunds, and\nreturns\n# A comment", "Refunds, and returns"),
        ('"Use when: #1 \\"asks\\"" # A comment', 'Use when: #1 "asks"'),
        (">-\n  Use when: asked", "Use when: asked"),
    ],
)
@pytest.mark.parametrize("other", ["license: MIT", "argument-hint: [a] [b]\nmetadata:\n\tx: 1"])
def test_a_description_is_read_as_its_author_meant_it(written, read, other, tmp_path):
    text = f"---\nname: refunds # A comment\ndescription: {written}\n{other}\n---\nBody"
    skills = Skills([write(tmp_path / "SKILL.md", text)])
    assert dict(skills) == {"refunds": Skill("refunds", read or written, "Body")}


def test_a_skill_is_found_in_a_group_or_by_its_file_and_may_lack_a_name(tmp_path):
    write(tmp_path / "all/shop/refunds/SKILL.md", CLEAN.replace("name: refunds\n", ""))
    write(tmp_path / "all/shop/refunds/templates/SKILL.md", "Not a skill")
    write(tmp_path / "all/node_modules/x/SKILL.md", "Not ours")
    write(tmp_path / "one/SKILL.md", CLEAN.replace("refunds", "n" * 70))
    skills = Skills([tmp_path / "all", tmp_path / "one/SKILL.md"])
    assert (list(skills), skills.problems) == (["refunds", "n" * 70], [])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# No front matter", "must begin with"),
        ("---\nname: a\ndescription: b\n", "must begin with"),
        ("---\n---\n", "needs a `description`"),
        ("---\nname: a\ndescription:\n---\n", "needs a `description`"),
        (CLEAN, "also named 'refunds'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        pytest.param(CLEAN + "x" * 2**20, "over 1 MiB", id="large"),
    ],
)
def test_a_bad_skill_is_reported_and_spoils_no_other(content, cause, tmp_path, caplog):
    write(tmp_path / "a/SKILL.md", CLEAN)
    write(tmp_path / "b/SKILL.md", content)
    skills = Skills([tmp_path])
    assert dict(skills) == {"refunds": REFUNDS}
    (problem,) = skills.problems
    assert "b/SKILL.md is left out" in problem and cause in problem and problem in caplog.text


def test_a_folder_with_no_skill_is_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="nowhere: No such file"):
        Skills([tmp_path / "nowhere"])
    with pytest.raises(StartupError, match=r"there is no SKILL\.md in"):
        Skills([tmp_path])


@pytest.mark.parametrize(
    ("line", "for_model"),
    [
        ("disable-model-invocation: true", False),
        ('Disable_Model_Invocation: "Yes" # Dangerous: ask first', False),
        ("disable-model-invocation: False # For now", True),
    ],
)
def test_a_skill_can_be_kept_from_the_model(line, for_model, tmp_path):
    skills = Skills([write(tmp_path / "SKILL.md", CLEAN.replace("name:", f"{line}\nname:"))])
    assert (bool(skills.catalogue()), skills.need_tool) == (for_model, for_model)


async def test_only_a_turn_can_choose_such_a_skill_and_its_files_are_then_at_hand(serve, tmp_path):
    write(tmp_path / "refunds/SKILL.md", CLEAN)
    text = "---\nname: deploy\ndisable-model-invocation: true\n---\nRun scripts/go.sh."
    write(write(tmp_path / "deploy/SKILL.md", text) / "scripts/go.sh", "echo go")
    files = [{}, {"file": "./SKILL.md"}, {"file": "scripts/go.sh"}]
    *refused, allowed = (Call("load_skill", {"name": "deploy"} | file) for file in files)
    script = [Reply(calls=refused), "No.", allowed, "Done."]
    client, model = await serve(script, **with_agent(skills=[str(tmp_path)]))
    await client.run("Ship it.")
    assert b"deploy" not in model.requests[0].raw
    assert await outcomes(client) == ["FAILED", "FAILED"]
    await client.run("Ship it.", options={"skills": ["deploy"]})
    assert "Run scripts/go.sh." in model.requests[-1].instructions
    assert f"in the folder {tmp_path / 'deploy'}," in model.requests[-1].instructions
    assert shown(model)[-1] == "echo go"


@pytest.fixture
def load_skill(tmp_path):
    folder = write(tmp_path / "refunds/SKILL.md", CLEAN)
    write(folder / "references/policy.md", "\ufeff30 days")
    write(folder / "form.png", b"\x89PNG\0")
    write(folder / "old.txt", "é".encode("cp1252"))
    write(folder / ".env", "private")
    write(tmp_path / "outside.txt", "private")
    (folder / "link").symlink_to(tmp_path / "outside.txt")
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "pipe")
    return Skills([folder]).tool


async def test_the_model_loads_a_body_and_then_its_files(load_skill, tmp_path):
    body, _, files = (await call(load_skill, name="refunds")).content.rpartition("\n\n")
    assert body == REFUNDS.body
    assert f"in the folder {tmp_path / 'refunds'}," in files
    assert files.splitlines()[1:] == ["- form.png", "- old.txt", "- references/policy.md"]
    policy = await call(load_skill, name="refunds", file="references/policy.md")
    assert policy.content == "30 days"
    form = await call(load_skill, name="refunds", file="form.png")
    assert form.attachments[0].name.endswith(".png")
    old = await call(load_skill, name="refunds", file="old.txt")
    assert old.attachments[0].data == "é".encode("cp1252")  # It is not garbled into text.
    assert (await call(load_skill, name="x")).content.endswith("The skills are: refunds")
    assert load_skill.on_crash == "retry"


async def test_nothing_but_the_skills_own_files_can_be_read(load_skill, tmp_path):
    outside = ["../outside.txt", str(tmp_path / "outside.txt"), "link"]
    for file in [*outside, ".env", "loop", "pipe", "references", "\0", "\ud800", "x" * 9999]:
        result = await call(load_skill, name="refunds", file=file)
        assert result.outcome == FAILED
        assert "has no file" in result.content
