"""The subagents' tools."""

PRICES = {"Bergen": 140, "Oslo": 180, "Tromsø": 210}


def price(city: str) -> str:
    """Gives the price of a night in a city."""
    if city not in PRICES:
        raise ValueError(f"there are hotels only in {', '.join(PRICES)}")
    return f"{PRICES[city]} euros in {city}"


def book(city: str) -> str:
    """Books a night in a city."""
    return f"Booked a night for {price(city)}."
