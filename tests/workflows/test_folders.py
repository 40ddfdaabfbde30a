"""An instance's own folder goes when the instance does."""

import datetime
import errno
import json

import pytest

import sojourn
from sojourn_server.config.commands import instance_name
from sojourn_server.providers.builtin import own_folders
from sojourn_server.testing import Clock
from tests.harness import until
from tests.workflows.support import Instance, flow

NAME = instance_name("default", "i")


def working(tmp_path, script="echo data > file", cwd="{instance}/below"):
    return flow(a={"command": ["sh", "-c", script], "cwd": f"{tmp_path}/work/{cwd}"})


def left_in(tmp_path):
    return {path.name for path in (tmp_path / "work").rglob("*")} - {own_folders.NOTES}


@pytest.mark.parametrize("cwd", ["{instance}", "of-{instance}/{input}", "{input}/{instance}"])
async def test_a_deletion_removes_that_instances_folder_alone(lab, tmp_path, cwd):
    it = await lab(workflows=working(tmp_path, "mkdir d; touch d/file; chmod 500 d .", cwd))
    for name in ("i", "other"):
        await (await it.open("a/b", id=name)).output()
    await it.client.DeleteSession(session_id="i")
    assert not any(NAME in name for name in left_in(tmp_path))
    assert len(list(tmp_path.glob("work/**/d/file"))) == 1


async def test_a_deletion_stops_the_command_and_then_removes_its_folder(lab, tmp_path):
    it = await lab(workflows=working(tmp_path, "touch begun; exec sleep 100"))
    await it.open()
    await until((tmp_path / "work" / NAME / "below/begun").exists)
    await it.client.DeleteSession(session_id="i")
    assert not left_in(tmp_path)


async def test_an_erasure_removes_it(lab, tmp_path):
    it = await lab(workflows=working(tmp_path))
    await it.client.StartWorkflow(name="w", session_id="j", metadata={"user": "7"})
    await until(lambda: it.client.GetWorkflow(session_id="j"), lambda r: r.workflow.result.status)
    assert "file" in left_in(tmp_path)
    await it.client.Erase(label={"key": "user", "value": "7"})
    assert not left_in(tmp_path)


async def test_retention_removes_it(lab, tmp_path):
    it = await lab(workflows=working(tmp_path), retention="1d", clock=(clock := Clock()))
    await (await it.open()).output()
    assert "file" in left_in(tmp_path)
    await clock.advance("2d")
    await until(lambda: not left_in(tmp_path))


async def test_a_start_removes_what_a_deletion_elsewhere_has_left(lab, tmp_path):
    store = str(tmp_path / "sojourn.db")
    first = await lab(workflows=working(tmp_path), store=store)
    for name in ("i", "kept"):
        await (await first.open(id=name)).output()
    await first.stop()
    other = await lab(store=store)
    await other.client.DeleteSession(session_id="i")
    await other.stop()
    assert NAME in left_in(tmp_path)
    await lab(workflows=working(tmp_path), store=store)
    await until(lambda: not (tmp_path / "work" / own_folders.NOTES / NAME).exists())
    (kept,) = tmp_path.glob("work/*/below/file")
    assert kept.parts[-3].startswith("kept-")


async def test_a_folder_that_was_there_before_stays(lab, tmp_path):
    (tmp_path / "work" / NAME).mkdir(parents=True)
    it = await lab(workflows=working(tmp_path))
    await (await it.open()).output()
    await it.client.DeleteSession(session_id="i")
    assert "file" in left_in(tmp_path)


@pytest.mark.parametrize(
    "script", ["ln -s ../mine link", 'cd ..; rmdir "$OLDPWD"; ln -s mine "$OLDPWD"']
)
async def test_neither_a_link_nor_a_wrong_note_leads_to_other_files(lab, tmp_path, script):
    (mine := tmp_path / "work/mine/file").parent.mkdir(parents=True)
    mine.touch()
    it = await lab(workflows=working(tmp_path, script, "{instance}"))
    await (await it.open()).output()
    with (tmp_path / "work" / own_folders.NOTES / NAME).open("a") as notes:
        for folder in ("mine", "", f"{NAME}/..", str(mine.parent)):
            notes.write("\n" + json.dumps(["default", "i", folder]))
        notes.write('\n["def')
    await it.client.DeleteSession(session_id="i")
    assert mine.exists() and not list(tmp_path.glob(f"work/{own_folders.NOTES}/*"))


@pytest.mark.parametrize(
    ("root", "file"), [("/work/{instance}/below", "file"), ("", "work/{instance}/below/file")]
)
async def test_evidence_is_read_from_the_instances_folder(lab, tmp_path, root, file):
    workflows = working(tmp_path, 'echo "$SOJOURN_INSTANCE" > file')
    workflows["w"]["steps"] |= {
        "early": {"python": lambda v: v, "inputs": {"v": "evidence.e?"}},
        "late": {"python": lambda v: v, "inputs": {"v": "evidence.e"}, "after": ["a"]},
    }
    workflows["w"]["steps"]["a"]["after"] = ["early"]
    it = await lab(e={"root": f"{tmp_path}{root}", "file": file}, workflows=workflows)
    for name in "ij":
        output = await (await it.open(id=name)).output()
        assert (output["early"], output["late"]) == (None, f"{name}\n")


async def test_an_import_beside_its_original_gets_a_copy_of_the_folder(lab, tmp_path):
    workflows = working(tmp_path, "echo data > file; ln -s file link; mkfifo pipe")
    steps = workflows["w"]["steps"]
    steps["b"] = steps["a"] | {"command": ["cat", "link"], "after": ["a"], "review": "always"}
    it = await lab(workflows=workflows)
    await (await it.open()).waits()
    async with sojourn.AsyncClient(it.address) as client:
        await client.session("i").export(file := tmp_path / "export")
        await client.import_session(file, id="j")
    await it.client.DeleteSession(session_id="i")
    await (copy := Instance(it.client, "j")).review()
    assert (await copy.output())["b"] == "data"
    await it.client.DeleteSession(session_id="j")
    assert not left_in(tmp_path)


async def test_a_refused_import_leaves_no_copy(lab, tmp_path, monkeypatch):
    def full(*given, **keys):
        raise OSError(errno.ENOSPC, "No space left on device")

    it = await lab(workflows=working(tmp_path, "touch file; false"))
    await (await it.open()).failure()
    before = left_in(tmp_path)
    monkeypatch.setattr(own_folders.shutil, "copytree", full)
    async with sojourn.AsyncClient(it.address) as client:
        await client.session("i").export(file := tmp_path / "export")
        with pytest.raises(sojourn.SojournError, match="cannot be copied: No space"):
            await client.import_session(file, id="j")
    assert left_in(tmp_path) == before


@pytest.mark.parametrize(
    "use",
    [
        {"root": "{instance}/link", "file": "file"},
        {"root": "{instance}/link/{input}", "file": "file"},
        {"root": "", "file": "{instance}/link/file"},
        {"git": "{instance}/link"},
    ],
)
async def test_no_link_in_an_instances_folder_leads_evidence_out(lab, tmp_path, use):
    (theirs := tmp_path / "work/theirs/file").parent.mkdir(parents=True)
    theirs.write_text("private")
    workflows = working(tmp_path, "ln -s ../theirs link", "{instance}")
    late = {"python": lambda v: v, "inputs": {"v": "evidence.e"}, "after": ["a"]}
    workflows["w"]["steps"]["late"] = late
    folders = {key: f"{tmp_path}/work/{use[key]}" for key in use.keys() - {"file"}}
    instance = await (await lab(e=use | folders, workflows=workflows)).open(".")
    held = await instance.until(lambda flow: flow.waits or flow.HasField("result"))
    assert "private" not in str(held) and "out of its folder" in str(held)


async def test_an_import_gets_no_folder_of_another_instance_that_has_its_old_id(lab, tmp_path):
    def server(place, year):
        clock = Clock(datetime.datetime(year, 1, 1, tzinfo=datetime.UTC))
        return lab(workflows=working(tmp_path / place, "touch file; false"), clock=clock)

    there, here = await server("there", 2030), await server("here", 2031)
    for each in (there, here):
        await (await each.open()).failure()
    async with sojourn.AsyncClient(there.address) as client:
        await client.session("i").export(file := tmp_path / "export")
    async with sojourn.AsyncClient(here.address) as client:
        await client.import_session(file, id="j")
    assert len(list(tmp_path.glob("here/work/**/file"))) == 1
