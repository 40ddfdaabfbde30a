"""Skill folders, as people save them, and the tool that loads them."""

import os

import pytest

from sojourn_server.errors import StartupError
from sojourn_server.tools import Skill, Skills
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
    ("content", "cause"),
    [
        ("# No front matter", "must begin with"),
        ("---\nname: a\ndescription: b\n", "must begin with"),
        ("---\n---\n", "needs `name`"),
        ("---\nname: a\ndescription: [b]\n---\n", "needs `description`"),
        ("\n---\nname: a\ndescription: Use when: asked\n---\n", "line 4.*Put quotes"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        pytest.param(CLEAN + "x" * 2**20, "over 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_by_name(content, cause, tmp_path):
    with pytest.raises(StartupError, match=rf"SKILL\.md.*{cause}"):
        Skills([write(tmp_path / "SKILL.md", content)])


def test_a_bad_folder_is_refused_by_name(tmp_path):
    with pytest.raises(StartupError, match="nowhere: No such file"):
        Skills([tmp_path / "nowhere"])
    with pytest.raises(StartupError, match=r"there is no SKILL\.md in"):
        Skills([tmp_path])
    with pytest.raises(StartupError, match="is also named 'refunds'"):
        Skills([write(tmp_path / folder / "SKILL.md", CLEAN) for folder in "ab"])


@pytest.fixture
def load_skill(tmp_path):
    folder = write(tmp_path / "refunds/SKILL.md", CLEAN)
    write(folder / "references/policy.md", "\ufeff30 days")
    write(folder / "form.png", b"\x89PNG\0")
    write(folder / ".env", "private")
    write(tmp_path / "outside.txt", "private")
    (folder / "link").symlink_to(tmp_path / "outside.txt")
    (folder / "loop").symlink_to(folder / "loop")
    os.mkfifo(folder / "pipe")
    return Skills([folder]).tool


async def test_the_model_loads_a_body_and_then_its_files(load_skill):
    body, _, files = (await call(load_skill, name="refunds")).content.rpartition("\n\n")
    assert body == REFUNDS.body
    assert files.splitlines()[1:] == ["- form.png", "- references/policy.md"]
    policy = await call(load_skill, name="refunds", file="references/policy.md")
    assert policy.content == "30 days"
    form = await call(load_skill, name="refunds", file="form.png")
    assert form.attachments[0].media_type == "image/png"
    assert (await call(load_skill, name="x")).content == "There is no skill 'x', only: refunds"
    assert load_skill.on_crash == "retry"


async def test_nothing_but_the_skills_own_files_can_be_read(load_skill, tmp_path):
    outside = ["../outside.txt", str(tmp_path / "outside.txt"), "link"]
    for file in [*outside, ".env", "loop", "pipe", "references", "\0", "\ud800", "x" * 9999]:
        result = await call(load_skill, name="refunds", file=file)
        assert result.outcome == FAILED
        assert "has no file" in result.content
