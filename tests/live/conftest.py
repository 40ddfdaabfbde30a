"""llama.cpp and Ollama on loopback, from the folder that `make live` fills."""

import asyncio
import contextlib
import os
import signal
import subprocess
from pathlib import Path

import httpx
import pytest

from tests import harness

HERE = Path(__file__).parent
WINDOW = 2048
# More threads than free cores slow both servers down many times over.
THREADS = os.environ.get("LIVE_THREADS", "1")
# One step of a model on a busy CPU can take minutes.
PATIENCE = 900


def installed(path):
    return Path(os.environ["LIVE"], path)


def is_up(url):
    try:
        return httpx.get(f"{url}/v1/models").is_success
    except httpx.TransportError:
        return False


@contextlib.contextmanager
def serving(command, url, log, env=None):
    async def probe():
        assert process.poll() is None, log.read_text()
        return is_up(url)

    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=env, process_group=0)
    try:
        asyncio.run(harness.until(probe))
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Ollama runs its model in a child.
        process.wait()


@contextlib.contextmanager
def llama_cpp(port, folder):
    url = f"http://127.0.0.1:{port}"
    options = f"--host 127.0.0.1 --port {port} --alias small --ctx-size {WINDOW} --parallel 1"
    options += f" --threads {THREADS} --offline --no-webui --jinja"
    files = ["--model", installed("model.gguf"), "--chat-template-file", HERE / "llama.jinja"]
    command = [installed("llama.cpp/bin/llama-server"), *options.split(), *files]
    with serving(command, url, folder / "log"):
        yield url


@contextlib.contextmanager
def ollama(port, folder):
    url, program = f"http://127.0.0.1:{port}", installed("ollama/bin/ollama")
    env = os.environ | {
        "HOME": str(folder),
        "OLLAMA_HOST": url,
        "OLLAMA_MODELS": str(installed("ollama-models")),
        "OLLAMA_NO_CLOUD": "1",
    }
    (folder / "Modelfile").write_text(
        f'FROM {installed("model.gguf")}\nTEMPLATE """{(HERE / "ollama.tmpl").read_text()}"""\n'
        f"PARAMETER num_ctx {WINDOW}\nPARAMETER num_thread {THREADS}\n"
    )
    with serving([program, "serve"], url, folder / "log", env):
        create = [program, "create", "small"]
        subprocess.run(create, cwd=folder, env=env, check=True, capture_output=True)
        yield url


@pytest.fixture(scope="module", params=[llama_cpp, ollama])
def model_server(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "PATIENCE", PATIENCE)
        with request.param(harness.lasting_port(), tmp_path_factory.mktemp("model")) as url:
            yield {"vendor": request.param.__name__.replace("_", "-"), "url": url}
