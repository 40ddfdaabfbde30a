"""The agent's one tool, and a stand-in for the shop's API behind it."""

from sojourn import Context

_ORDERS_BY_TOKEN = {"token-of-user-1": ["a kettle"], "token-of-user-2": ["a tent", "a lamp"]}


def my_orders(context: Context) -> str:
    """Lists the user's orders."""
    orders = _ORDERS_BY_TOKEN[context.secrets["shop_token"]]
    return f"{context.owner} has ordered {' and '.join(orders)}."
