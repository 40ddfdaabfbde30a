"""Evidence from a file, an HTTP GET and a git diff."""

import hashlib
import http.server
import os
import subprocess
import threading

import pytest

from sojourn_server.providers import Pass
from tests.harness import refusal
from tests.workflows.support import inputs_of, one_step, step

OPTIONAL = one_step(inputs={"fact": "evidence.e?"})


async def given(it, value, id="i"):
    """What the participant was given, and its citation."""
    instance = await it.open(value, id=id)
    await instance.output()
    citation = (await instance.read()).steps[0].attempts[0].citations[0]
    return inputs_of(it.model.requests[-1])["fact"], citation


@pytest.fixture
async def files(lab, tmp_path):
    (root := tmp_path / "root").mkdir()
    (tmp_path / "private").write_text("private")
    return await lab(e={"file": "{input}", "root": str(root)}, workflows=OPTIONAL), root


async def test_a_file_reads_the_same_however_it_was_saved(files):
    it, root = files
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (root / encoding).write_bytes(data := "Zoë\r\nends\r\n".encode(encoding))
        text, citation = await given(it, encoding, id=encoding)
        assert text == "Zoë\nends\n"
        assert citation.detail == f"{encoding} sha256:{hashlib.sha256(data).hexdigest()}"


async def test_part_of_a_json_file_can_be_bound(lab, tmp_path):
    (tmp_path / "7.json").write_text('{"total": 12}', encoding="utf-8-sig")
    section = {"file": "{inputs.n}.json", "root": str(tmp_path), "format": "json"}
    workflows = one_step(inputs={"n": "input.order", "fact": "evidence.e.total"})
    it = await lab(e=section | {"immutable": True}, workflows=workflows)
    total, citation = await given(it, {"order": 7})
    assert total == 12 and citation.immutable


async def test_no_input_leads_out_of_the_root(files):
    it, root = files
    (root / "link").symlink_to("../private")
    (root / "up").symlink_to("..")
    (root / "real").write_text("public")
    (root / "alias").symlink_to("real")
    paths = ["../private", str(root.parent / "private"), "link", "up/private", "up/no", "a\0", ""]
    for number, path in enumerate([*paths, None, ["real"]]):
        assert (await (await it.open(path, id=f"i{number}")).failure()).reason == "PROVIDER_REFUSED"
    assert not it.model.requests
    assert (await given(it, "alias"))[0] == "public"


async def test_only_a_file_that_is_known_to_be_missing_is_absent(files):
    it, root = files
    assert (await given(it, "none"))[1].absent
    os.mkfifo(root / "pipe")
    (root / "latin").write_bytes(b"Zo\xeb")
    (root / "large").write_bytes(b"x" * (2**22 + 1))
    for name, words in [("pipe", "regular file"), ("latin", "not UTF-8"), ("large", "larger")]:
        await (await it.open(name, id=name)).waits(words)
    root.rename(root.with_name("unmounted"))
    await (await it.open("none", id="later")).waits("root folder is missing")


@pytest.fixture
def site():
    """A web server that answers from `pages`, and notes each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path, self.headers["authorization"]))
            status, headers, body = server.pages.get(self.path.partition("?")[0], (404, {}, b""))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.seen = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
async def web(lab, site, monkeypatch):
    monkeypatch.setenv("SITE_TOKEN", "very-secret")
    section = {"url": site.url + "/docs/{input}?key=also-secret", "token_env": "SITE_TOKEN"}
    return await lab(e=section, workflows=OPTIONAL)


async def test_a_page_is_cited_and_no_secret_is_kept(web, site):
    site.pages["/docs/old"] = 302, {"location": "new"}, b""
    latin = {"content-type": "text/plain; charset=latin-1"}
    site.pages["/docs/new"] = 200, latin, b"Zo\xeb\r\nvery-secret"
    text, citation = await given(web, "old")
    assert text == "Zoë\n[secret]" and citation.detail.startswith(f"{site.url}/docs/new sha256:")
    assert site.seen[0] == ("/docs/old?key=also-secret", "Bearer very-secret")
    assert (await given(web, "none", id="j"))[1].absent
    for session_id in "ij":
        assert "-secret" not in str(await web.client.events(session_id))


async def test_an_input_stays_one_part_of_the_urls_path(web, site):
    for number, text in enumerate(["..", "../x", "%2e%2e/x", "..\\x", "..;/x"]):
        failure = await (await web.open(text, id=f"i{number}")).failure()
        assert failure.reason == "PROVIDER_REFUSED"
    await given(web, "/a?b#c@d\r\n")
    assert [path for path, _ in site.seen] == ["/docs/%2Fa%3Fb%23c%40d%0D%0A?key=also-secret"]


async def test_a_redirect_stays_on_the_host_and_under_the_path(web, site):
    same_server = site.url.replace("127.0.0.1", "localhost")
    targets = ["/admin", "/docs-old/a", "/docs/%2e%2e/admin", f"{same_server}/docs/a"]
    for number, target in enumerate(targets):
        site.pages[f"/docs/{number}"] = 302, {"location": target}, b""
        await (await web.open(number, id=f"i{number}")).waits("redirected away")
    assert {path.partition("?")[0] for path, _ in site.seen} == set(site.pages)


async def test_a_site_in_trouble_is_unavailable(web, site):
    troubles = {
        "HTTP 503": (503, {}, b""),
        "more than 5 times": (302, {"location": "1"}, b""),
        "larger than": (200, {}, b"x" * (2**22 + 1)),
        "RemoteProtocolError": (200, {"content-length": "9"}, b"cut"),
    }
    for number, (words, page) in enumerate(troubles.items()):
        site.pages[f"/docs/{number}"] = page
        await (await web.open(number, id=f"i{number}")).waits(words)
    assert not web.model.requests


@pytest.fixture
def git(tmp_path):
    def run(*arguments):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    run("init", "-q")
    (tmp_path / "a.txt").write_text("old\n")
    run("add", ".")
    run("commit", "-qm", "Begin")
    return run


async def test_a_diff_is_against_the_commit_at_opening_and_shows_new_files(lab, git, tmp_path):
    baseline = git("rev-parse", "HEAD")

    def edit(answer):
        (tmp_path / "a.txt").write_text("committed\n")
        git("commit", "-qam", "Change")
        (tmp_path / "b.txt").write_text("untracked\n")
        return Pass()

    steps = {"a": step(checks=["c"]), "b": step(after=["a"], inputs={"fact": "evidence.e"})}
    it = await lab(c=edit, e={"git": str(tmp_path)}, workflows={"w": {"steps": steps}})
    workflow = await (await it.open()).ended()
    lines = inputs_of(it.model.requests[1])["fact"].splitlines()
    assert {"-old", "+committed", "+untracked"} <= set(lines)
    assert workflow.steps[1].attempts[0].citations[0].detail == f"git diff {baseline}"
    assert git("status", "--porcelain") == "?? b.txt"


async def test_an_input_is_only_ever_a_path_to_git(lab, git, tmp_path):
    (tmp_path / "a.txt").write_text("new\n")
    it = await lab(e={"git": str(tmp_path), "paths": ["{input}"]})
    assert "+new" in (await given(it, "a.txt"))[0]
    for number, path in enumerate(["--output=made", ":(top)a.txt", "*"]):
        assert (await given(it, path, id=f"i{number}"))[0] == ""
    assert not (tmp_path / "made").exists()


async def test_a_pin_that_is_no_commit_never_reaches_git(lab, git, tmp_path):
    provider = (await lab(e={"git": str(tmp_path)})).providers["e"]
    assert provider.accepts(git("rev-parse", "HEAD"))
    assert not any(map(provider.accepts, ["--output=made", "HEAD", "a" * 40 + "\n", {}, None]))


async def test_without_a_baseline_no_instance_opens(lab, git, tmp_path):
    it = await lab(e={"git": str(tmp_path), "baseline": "no-such-branch"})
    assert "no baseline 'no-such-branch'" in (await refusal(it.open())).details()


async def test_a_header_has_one_value_however_its_name_is_spelt(lab, site, monkeypatch):
    monkeypatch.setenv("SITE_TOKEN", "very-secret")
    keys = {"headers": {"Authorization": "Basic stale"}, "token_env": "SITE_TOKEN"}
    await given(await lab(e={"url": site.url + "/{input}", **keys}, workflows=OPTIONAL), "a")
    assert site.seen == [("/a", "Bearer very-secret")]


async def test_a_diffs_folder_can_be_chosen_but_not_left(lab, git, tmp_path):
    git("worktree", "add", "-q", "--detach", "trees/one")
    (tmp_path / "trees/one/a.txt").write_text("new\n")
    it = await lab(e={"git": f"{tmp_path}/trees/{{input}}"})
    assert "-old\n+new" in (await given(it, "one"))[0]
    assert (await (await it.open("..", id="up")).failure()).reason == "PROVIDER_REFUSED"
    await (await it.open("none", id="none")).waits("there is no folder")
    assert not it.providers["e"].accepts("--output=made")


async def test_a_diff_that_is_not_utf_8_says_so_and_shows_the_bytes(lab, git, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9\n")
    diff, _ = await given(await lab(e={"git": str(tmp_path)}), "")
    assert diff.startswith("[This diff is not exact") and "+caf\\xe9" in diff
