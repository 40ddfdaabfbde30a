from sojourn_server.testing import Reply

MODEL = "scripted:model"
# A token in costs a thousandth of a dollar, and a token out a hundredth.
PRICES = {"scripted": {"input": 1000, "output": 10_000}}


def costing(dollars, text="Done.", **more):
    return Reply(text, usage=(round(dollars * 1000), 0), **more)


async def totals(client, *by, **fields):
    """Every row, by its keys."""
    found, token = {}, ""
    while True:
        page = await client.ListUsage(by=by, page_token=token, **fields)
        for row in page.totals:
            keys = tuple(getattr(row, key) for key in by)
            keys = keys[0] if len(by) == 1 else keys
            assert keys not in found
            found[keys] = row
        if not (token := page.next_page_token):
            return found


async def total(client, **fields):
    return (await totals(client, **fields))[()]


def tokens(usage):
    return usage.input_tokens, usage.output_tokens


async def agreed(client, session_id="s"):
    """The ledger's total, which must be what the session says that it has used."""
    row = await total(client)
    assert row.usage == (await client.session(session_id)).usage
    return row
