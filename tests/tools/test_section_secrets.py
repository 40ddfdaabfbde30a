"""A secret that a section takes from the environment is hidden however a program quotes it."""

import base64
import json
import urllib.parse

import pytest

from sojourn_server.tools.secrets import Secrets

SECRET = 'k3y"with+signs/=ä'


@pytest.mark.parametrize(
    "spell",
    [str, json.dumps, urllib.parse.quote, lambda text: base64.b64encode(text.encode()).decode()],
)
def test_each_spelling_is_hidden(monkeypatch, spell):
    monkeypatch.setenv("SHOP_KEY", SECRET)
    (secrets := Secrets()).read("SHOP_KEY")
    assert secrets.hide(f"Refused: {spell(SECRET)}").replace('"', "") == "Refused: [secret]"


def test_a_short_value_stays_in_the_text(monkeypatch):
    monkeypatch.setenv("SHOP_MODE", "on")
    (secrets := Secrets()).read("SHOP_MODE")
    assert secrets.hide("It is on.") == "It is on."
