"""Tokens, and text and files that come from users, models and tools."""

import base64
import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jwt.algorithms import OKPAlgorithm
from playwright.sync_api import expect

from sojourn import v1 as pb
from sojourn_server import Context
from sojourn_server.testing import Call
from tests.access.support import secret_of
from tests.web.browser.support import SHOP, follow, press, replies, say, sign_in

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"
MARKDOWN = f"""**Bold** {MARKUP}

![chart](https://other.example/c.png) [good](https://other.example/a) [script](javascript:alert(3))
[data](data:text/html,x) [relative](/health) [entity](java&#115;cript:alert(4))

<iframe src="/health"></iframe>"""
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
NOTE_BLOB_TYPES = """
    window.blobTypes = [];
    const create = URL.createObjectURL;
    URL.createObjectURL = (blob) => (blobTypes.push(blob.type), create(blob));
"""
# It holds back the first answer that has no wait, and notes what the feed has said.
SLOW_READ = """
    window.feed = "";
    const send = fetch;
    window.fetch = async (url, options) => {
        const response = await send(url, options);
        if (url.endsWith("/WatchSessions") && response.ok) {
            const texts = response.clone().body.pipeThrough(new TextDecoderStream());
            texts.pipeTo(new WritableStream({write: (text) => (feed += text)})).catch(() => {});
        }
        if (url.endsWith("/GetSession") && !window.release) {
            const {session} = await response.clone().json();
            if (!session.waits) await new Promise((resolve) => (window.release = resolve));
        }
        return response;
    };
"""
SCOPES = {"all": ["chat", "review", "admin"], "chat": ["chat"], "review": ["review"]}


def test_markup_stays_text(serve, page):
    site = serve([MARKDOWN, Call("refund", {"order": 1, "amount": 2}), "> " * 10_000], **SHOP)
    session = site.client.session("s", agent="default")
    session.call(MARKUP)
    site.open("sessions/s")
    transcript = page.get_by_role("log")
    expect(transcript.locator("strong")).to_have_text("Bold")
    expect(page.locator(".message")).to_have_text(MARKUP)
    expect(replies(page)).to_contain_text(MARKUP)
    expect(transcript.locator("img, script, iframe")).to_have_count(0)
    links = replies(page).locator("a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://other.example/c.png", "https://other.example/a"]
    say(page, "Refund it.")
    press(page, "Approve")
    expect(replies(page)).to_have_count(2)


def test_markdown_that_is_too_deep_or_too_wide_stays_text(serve, page):
    texts = ["> " * 1000 + "x", "- " * 500 + "x", "|a" * 200 + "\n" + "|-" * 200 + "\na" * 200]
    site = serve([*texts, "|a|b|\n|-|-|\n|1|2|"])
    for _ in range(4):
        site.client.session("s", agent="default").call("Go.")
    site.open("sessions/s")
    expect(replies(page)).to_have_count(4)
    assert replies(page).all_text_contents() == [*texts, "ab12"]


def test_a_reviewer_sees_characters_that_would_hide_or_reorder_text(serve, page):
    def pay(to: str) -> str:
        """Pays someone."""
        return "Paid."

    tools = {"pay": {"python": pay, "review": "always"}}
    call = Call("pay", '{"to": "a\u202eb\u200bc"}')
    site = serve([call], agents={"default": {"tools": ["pay"]}}, tools=tools)
    site.client.session("s", agent="default").call("Go.")
    site.open("inbox")
    expect(page.locator(".wait pre")).to_contain_text(r"a\u202eb\u200bc")


def test_an_attachment_is_a_picture_or_a_download_and_never_a_page(serve, page):
    site = serve(["Seen."])
    drawing = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>'
    files = [
        pb.Attachment(name="page.html", media_type="text/html", data=MARKUP.encode()),
        pb.Attachment(name="drawing.svg", media_type="image/svg+xml", data=drawing),
        pb.Attachment(name="pixel.png", media_type="image/png", data=PIXEL),
    ]
    site.client.session("s", agent="default").call("Look.", attachments=files)
    page.add_init_script(NOTE_BLOB_TYPES)
    site.open("sessions/s")
    expect(page.get_by_role("log").locator("img")).to_have_js_property("naturalWidth", 1)
    for file in files:
        with page.expect_download() as saved:
            page.get_by_role("button", name=file.name).click()
        assert saved.value.path().read_bytes() == file.data
    assert page.evaluate("blobTypes") == ["application/octet-stream"] * 3


def test_a_token_is_asked_for_and_gets_what_its_scopes_allow(serve, page):
    site = serve([Call("refund", {"order": 1, "amount": 2}), "Done."], SCOPES, **SHOP)
    site.client.session("s", agent="default").call("Refund it.")
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    site.open()
    sign_in(page, "a-wrong-token")
    expect(page.get_by_role("alert")).to_contain_text("The token was refused")

    sign_in(page, secret_of("chat"))
    expect(page.get_by_text("Your token cannot list sessions")).to_be_visible()
    page.get_by_label("Session id").fill("s")
    press(page, "Open")
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("Your token cannot do this")
    for screen in "Usage", "Inbox":
        follow(page, screen)
        page.reload()
        expect(page.get_by_role("alert")).to_contain_text("Your token cannot do this")

    press(page, "Sign out")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    sign_in(page, secret_of("review"))
    press(page, "Approve")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    assert site.client.session("s").wait(1).text == "Done."
    assert not [url for url in (*urls, page.url) for name in SCOPES if secret_of(name) in url]


def test_a_reviewers_inbox_keeps_a_wait_that_begins_while_its_session_is_read(serve, page):
    calls = [Call("refund", {"order": 1, "amount": amount}) for amount in (2, 3)]
    site = serve([calls[0], "Done.", calls[1]], SCOPES, **SHOP)
    (session := site.client.session("s", agent="default")).call("Refund it.")
    page.add_init_script(SLOW_READ)
    site.open("inbox")
    sign_in(page, secret_of("review"))
    press(page, "Approve")
    page.wait_for_function("() => window.release")
    session.wait(1)
    session.call("Again.")
    page.wait_for_function("() => window.feed.includes('3}')")
    page.evaluate("() => release()")
    expect(page.locator(".wait pre")).to_contain_text('"amount": 3')


def test_an_end_user_can_chat_and_give_a_secret(serve, page, tmp_path):
    def orders(context: Context) -> str:
        """Lists the user's orders."""
        return f"The key has {len(context.secrets['shop_key'])} characters."

    key = Ed25519PrivateKey.generate()
    public = OKPAlgorithm.to_jwk(key.public_key(), as_dict=True)
    (jwks := tmp_path / "jwks.json").write_text(json.dumps({"keys": [public]}))
    login = {"issuer": "login", "audience": "sojourn", "jwks": str(jwks)}
    serve(
        lambda request: request.results[0].text if request.results else Call("orders"),
        jwt=login | {"default_tenant": "shop", "user_agents": ["default"]},
        agents={"default": {"tools": ["orders"]}},
        tools={"orders": {"python": orders, "secrets": ["shop_key"]}},
    ).open()
    claims = {"iss": "login", "aud": "sojourn", "exp": time.time() + 3600}
    sign_in(page, jwt.encode(claims | {"sub": "u-1", "scope": "user"}, key, "EdDSA"))
    press(page, "New session")
    press(page, "Create")
    say(page, "My orders?")
    expect(page.get_by_label("shop_key")).to_be_visible()
    follow(page, "Sessions")
    page.reload()
    page.get_by_role("link", name="Inbox").click()
    page.get_by_label("shop_key").fill("12345")
    press(page, "Give secrets")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    follow(page, "Sessions")
    page.locator(".row").click()
    expect(replies(page)).to_have_text(["The key has 5 characters."])
    follow(page, "Turn 1")
    expect(page.get_by_role("list", name="Events")).to_contain_text("turn_finished")
    follow(page, "Sessions")
    expect(page.locator(".row")).to_contain_text("default · u-1")
