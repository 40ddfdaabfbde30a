"""SIGHUP, `sojourn reload` and `sojourn serve --watch`, on a real process."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys

from tests.harness import Client, ServerProcess, model_config, until
from tests.reload.support import ending, said, still_works

TOOL = 'def ping() -> str:\n    """Pings."""\n    return "{}"\n'
WITH_TOOL = 'tools = ["ping"]\n[tools.ping]\npython = "pinging:ping"\n'


def reloads(server):
    return server.log.count("the config is reloaded")


async def cli(folder, *arguments, verb="reload"):
    command = [sys.executable, "-m", "sojourn_server", verb, *arguments]
    return await asyncio.to_thread(
        subprocess.run, command, cwd=folder, capture_output=True, text=True, check=False
    )


async def test_sighup_reloads_and_a_bad_or_missing_file_changes_nothing(tmp_path, model):
    with ServerProcess(tmp_path, model_config(model)) as server:
        async with Client(server.address) as client:
            stream = await client.attach("s", agent={})
            server.configure(model_config(model) + 'instructions = "New."')
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: reloads(server))
            server.configure("[agents")
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: "refused, and generation 2 stays" in server.log)
            (tmp_path / "sojourn.toml").unlink()
            server.process.send_signal(signal.SIGHUP)
            await until(lambda: "cannot read" in server.log)
            assert await said(client) == "Told: New." and await still_works(stream)
        assert "Traceback" not in server.log


def test_sighup_while_the_command_is_imported_does_not_end_it(tmp_path, model):
    hook = "lambda _, about: about[:1] == ('click',) and os.kill(os.getpid(), 1)"
    (tmp_path / "sitecustomize.py").write_text(f"import os, sys\nsys.addaudithook({hook})\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with ServerProcess(tmp_path, model_config(model), {"PYTHONPATH": path}) as server:
        assert server.process.poll() is None


async def test_sighup_during_the_start_reloads_once_the_server_runs(tmp_path, model):
    server = ServerProcess(tmp_path)
    (file := tmp_path / "sojourn.toml").unlink()
    # A pipe holds the server at the moment when it reads its config.
    os.mkfifo(file)

    def edit_meanwhile():
        with file.open("w") as pipe:
            file.unlink()
            server.configure(model_config(model) + 'instructions = "New."')
            server.process.send_signal(signal.SIGHUP)
            pipe.write(model_config(model))

    try:
        await asyncio.gather(asyncio.to_thread(server.start), asyncio.to_thread(edit_meanwhile))
        await until(lambda: reloads(server))
        async with Client(server.address) as client:
            assert await said(client) == "Told: New."
    finally:
        server.kill()


async def test_the_command_tells_what_changed_what_is_wrong_and_what_must_wait(tmp_path, model):
    (tmp_path / "pinging.py").write_text(TOOL.format("old"))
    with ServerProcess(tmp_path, model_config(model) + WITH_TOOL) as server:
        to = ("--server", server.address) if server.stand_ins else ()
        (tmp_path / "pinging.py").write_text(TOOL.format("newer"))
        server.configure("scheduler = false" + model_config(model) + WITH_TOOL + "timeout = 5")
        done = await cli(tmp_path, *to)
        assert (done.returncode, done.stdout.splitlines()[1:]) == (
            0,
            [
                "  changed: tools.ping",
                "  needs a restart: scheduler",
                "  needs a restart: pinging.py",
            ],
        )
        server.configure(model_config(model) + "tols = 1\n" + WITH_TOOL.replace(":ping", ":no"))
        done = await cli(tmp_path, *to, "--json")
        (node,) = json.loads(done.stdout)["nodes"]
        assert (done.returncode, node["generation"], len(node["faults"])) == (1, 2, 2)
        assert "edited since it was imported, which needs a restart" in node["faults"][1]


async def test_a_file_that_is_written_anew_with_the_same_text_is_no_change(tmp_path, model):
    def deploy(prompt, answer):
        skill = "---\ndescription: Helps.\n---\nDo it."
        texts = {"prompt.md": prompt, "pinging.py": TOOL.format(answer), "skills/a/SKILL.md": skill}
        shutil.rmtree(tmp_path / "skills", ignore_errors=True)
        (tmp_path / "skills/a").mkdir(parents=True)
        for name, text in texts.items():
            (tmp_path / "next").write_text(text)
            (tmp_path / "next").replace(tmp_path / name)

    async def reported():
        done = await cli(tmp_path, "--server", server.address, "--json")
        (node,) = json.loads(done.stdout)["nodes"]
        return node.get("changed", []), node.get("needs_restart", [])

    deploy("Old.", "old")
    keys = 'instructions_file = "prompt.md"\nskills = ["skills"]\n'
    with ServerProcess(tmp_path, model_config(model) + keys + WITH_TOOL) as server:
        deploy("Old.", "old")
        assert await reported() == ([], [])
        deploy("New.", "new")
        assert await reported() == (["agents.default", "prompt.md"], ["pinging.py"])
        deploy("New.", "old")
        assert await reported() == ([], [])


async def test_a_command_says_how_to_get_past_a_file_that_the_server_refuses(tmp_path, model):
    with ServerProcess(tmp_path, model_config(model)) as server:
        for verb, text in (("reviews", "colour = 1"), ("reload", "[agents")):
            server.configure(text)
            done = await cli(tmp_path, verb=verb)
            assert done.returncode == 1
            assert "sojourn.toml: " in done.stderr and "give --server" in done.stderr


async def test_the_command_says_when_there_is_no_server(tmp_path):
    done = await cli(tmp_path)
    assert done.returncode == 1 and "no server is running" in done.stderr
    assert not list(tmp_path.iterdir())


async def test_watching_follows_every_file_that_the_config_reads(tmp_path, model):
    async def saved(file, text, expected="the config is reloaded"):
        before = server.log.count(expected)
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_text(text)
        await until(lambda: server.log.count(expected) > before)

    skill = "---\nname: {0}\ndescription: {1}\n---\nDo it."
    (tmp_path / "skills/a").mkdir(parents=True)
    (tmp_path / "skills/a/SKILL.md").write_text(skill.format("a", "First."))
    (tmp_path / "token").write_text("one")
    config = 'tokens.t.token_file = "token"' + model_config(model) + 'skills = ["skills"]\n'
    server = ServerProcess(tmp_path, config)
    server.options = ["--watch"]
    with server:
        async with Client(server.address, "one") as old, Client(server.address, "two") as client:
            stream = await old.attach("s", agent={})
            await saved("token", "two")
            assert (await ending(stream))[1] == "TOKEN_REVOKED"
            await saved("skills/a/SKILL.md", skill.format("a", "Edited."))
            await saved("skills/b/SKILL.md", skill.format("b", "Added."))
            await until(lambda: said(client), lambda text: "Edited." in text and "Added." in text)
            await saved("sojourn.toml", config + WITH_TOOL, "cannot import")
            await saved("pinging.py", TOOL.format("pong"))
            assert await said(client, "ping") == "pong"
            await saved("pinging.py", TOOL.format("other"), "until a restart: pinging.py")
        assert "Traceback" not in server.log


async def test_saving_a_file_of_instructions_reaches_a_session_that_exists(tmp_path, model):
    (file := tmp_path / "prompt.md").write_text("Old.")
    server = ServerProcess(tmp_path, model_config(model) + 'instructions_file = "prompt.md"')
    server.options = ["--watch"]
    with server:
        async with Client(server.address) as client:
            assert await said(client, session_id="s") == "Told: Old."
            file.write_text("Newer.")
            await until(lambda: reloads(server))
            assert await said(client, session_id="s") == "Told: Newer."
