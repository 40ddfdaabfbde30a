from playwright.sync_api import expect


def refund(order: int, amount: int) -> str:
    """Refunds an order."""
    return f"Refunded {amount} on {order}."


SHOP = {
    "agents": {"default": {"tools": ["refund", "ask_user"]}},
    "tools": {"refund": {"python": refund, "review": "always"}},
}


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def follow(place, name):
    place.get_by_role("link", name=name, exact=True).click()


def say(page, text, key="Enter"):
    """The field is emptied once the last message has its ack."""
    field = page.get_by_role("textbox", name="Message")
    expect(field).to_have_value("")
    field.fill(text)
    field.press(key)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    press(page, "Sign in")


def standing(page):
    return page.get_by_role("list", name="Standing")


def replies(page):
    return page.locator(".turn:not(.rewound) .reply")
