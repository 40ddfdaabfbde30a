"""The agent's tools. A real shop would call its database and its payment provider here."""

from typing import Any

BALANCES = {7: 240, 8: 15}


def find_order(order: int) -> dict[str, int]:
    """Says how many euros of an order can be refunded."""
    if order not in BALANCES:
        raise LookupError(f"there is no order {order}")
    return {"order": order, "refundable": BALANCES[order]}


def refund(order: int, amount: int) -> str:
    """Pays back an amount of an order, in euros."""
    if not 0 < amount <= find_order(order)["refundable"]:
        raise ValueError(f"{amount} euros of order {order} cannot be refunded")
    BALANCES[order] -= amount
    return f"Refunded {amount} euros of order {order}."


def is_large(arguments: dict[str, Any]) -> bool:
    return bool(arguments["amount"] > 100)
