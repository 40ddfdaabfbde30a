import asyncio
import json
import sys
from subprocess import PIPE

import aiohttp

from tests.harness import PATIENCE
from tests.manual.pages import ROOT, blocks

EXAMPLE = ROOT / "examples/web"


async def test_the_site_signs_a_user_in_whose_page_then_talks_to_sojourn(tmp_path):
    program = sys.executable, EXAMPLE / "main.py", "0"
    process = await asyncio.create_subprocess_exec(*program, cwd=tmp_path, stdout=PIPE)
    try:
        origin = (
            (await asyncio.wait_for(process.stdout.readline(), 3 * PATIENCE)).split()[-1].decode()
        )
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            assert "dist/page.js" in await (await http.get(origin)).text()
            user = await (await http.post(f"{origin}/sign-in")).json()
            message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "The time?"}]}
            headers = {"Authorization": f"Bearer {user['token']}", "Origin": origin}
            body = {"id": "new-chat", "messages": [message]}
            response = await http.post(user["api"], json=body, headers=headers)
            lines = (await response.text()).splitlines()
    finally:
        process.kill()
        await process.communicate()
    assert response.headers["Access-Control-Allow-Origin"] == origin
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    assert [chunk["toolName"] for chunk in chunks if "toolName" in chunk] == ["local_time"]


def test_the_guide_quotes_the_example():
    _, quoted = blocks("docs/chat.md", "toml")
    assert quoted in (EXAMPLE / "sojourn.toml").read_text()
