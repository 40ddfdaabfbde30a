"""Times how long a session takes to open in the inspector. It needs `chromium`."""

import asyncio
import itertools
import shutil
import statistics

from playwright.async_api import Page, async_playwright

from benchmarks.features.seeding import Journal, seed, session_id
from benchmarks.rig import Rig
from benchmarks.server import HTTP, Server

SIZES = 200, 20_000
RUNS = 7
# The page's own clock leaves out the time that it takes to drive the browser.
UNTIL_SHOWN = """new Promise((resolve) => {
    const look = () => document.querySelector(".reply")
        ? setTimeout(() => resolve(performance.now()))
        : requestAnimationFrame(look);
    look();
})"""
FOLLOW = f"""async (route) => {{
    const began = performance.now();
    location.hash = route;
    return await {UNTIL_SHOWN} - began;
}}"""


async def by_link_ms(page: Page, site: str, route: str) -> float:
    await page.add_init_script(f"window.shown = {UNTIL_SHOWN}")
    await page.goto(site + route, wait_until="commit")
    return await page.evaluate("window.shown")


async def from_list_ms(page: Page, site: str, route: str) -> float:
    await page.goto(site)
    await page.locator(".row").first.wait_for()
    return await page.evaluate(FOLLOW, route)


WAYS = {"from the list": from_list_ms, "by a link, with an empty cache": by_link_ms}


def journal_of(server: Server, turns: int) -> Journal:
    journal = Journal(server)
    for number in range(turns):
        if number and number % 100 == 0:
            journal.submit(reset={})
        journal.turn()
    return journal


async def main() -> None:
    async with Rig.open() as rig, async_playwright() as playwright:
        server = Server(rig, settings=f"{HTTP}\nhibernate_after = 0")
        await seed(server, [journal_of(server, size) for size in SIZES])
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        async with server:
            site = f"http://127.0.0.1:{server.http_port}/"
            for (index, size), (way, open_ms) in itertools.product(enumerate(SIZES), WAYS.items()):
                route, times = f"#/sessions/{session_id(index)}", []
                for _ in range(RUNS):
                    async with await browser.new_context() as context:
                        times.append(await open_ms(await context.new_page(), site, route))
                median, slowest = statistics.median(times), max(times)
                print(f"{size:,} turns, {way}: median {median:.0f} ms, slowest {slowest:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main())
