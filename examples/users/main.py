"""Two end users and their backend share one agent. It runs offline, on a scripted model."""

import tempfile
import tomllib
from pathlib import Path

from login import publish_key, token_for

import sojourn
from sojourn_server.testing import Call, Request, ScriptedServer

CONFIG = Path(__file__).with_name("sojourn.toml")


def script(request: Request) -> Call | str:
    return request.results[0].text if request.results else Call("my_orders")


def sign_in(address: str, subject: str, scope: str = "user") -> sojourn.Client:
    return sojourn.Client(address, token=lambda: token_for(subject, scope))


def chat(client: sojourn.Client, shop_token: str) -> str:
    session = client.session(agent="support", annotations={"title": "My orders"})
    secrets = {"shop_token": shop_token}
    session.call("What have I odrered?", secrets=secrets)
    reply = session.edit("What have I ordered?", secrets=secrets)
    session.give_feedback(reply.turn, "good")
    print(reply.text)
    return session.id


def reopen(client: sojourn.Client, session_id: str, shop_token: str) -> None:
    reply = client.session(session_id).wait(secrets={"shop_token": shop_token})
    print(f"The latest turn is {reply.status}.")


def look_around(client: sojourn.Client, anothers_id: str) -> None:
    for each in client.session_page(page_size=20).sessions:
        print(f"{each.owner} sees {each.annotations['title']!r}.")
    try:
        client.session(anothers_id).info()
    except sojourn.NotFoundError:
        print("Another user's conversation is not found.")


def bill(backend: sojourn.Client) -> None:
    for total in backend.usage("owner"):
        cost = f"${total.cost:.6f}" if total.HasField("cost") else "cost unknown"
        print(f"{total.owner or 'Erased users'}: {total.calls} calls, {cost}")


def forget(backend: sojourn.Client, owner: str) -> None:
    erased = backend.erase(owner=owner)
    print(f"Sessions of {owner} erased: {erased.sessions}")


def main() -> None:
    jwt = tomllib.loads(CONFIG.read_text())["jwt"]
    with (
        tempfile.TemporaryDirectory() as folder,
        ScriptedServer(script, CONFIG, jwt=jwt | {"jwks": publish_key(folder)}) as server,
        sign_in(server.address, "user-1") as first,
        sign_in(server.address, "user-2") as second,
        sign_in(server.address, "backend", "admin") as backend,
    ):
        firsts_id = chat(first, "token-of-user-1")
        chat(second, "token-of-user-2")
        reopen(first, firsts_id, "token-of-user-1")
        look_around(second, firsts_id)
        bill(backend)
        forget(backend, "user-1")
        bill(backend)


if __name__ == "__main__":
    main()
