"""`sojourn serve`, forked from a process that has done its imports, so that restarts are cheap."""

import multiprocessing
import os
import sys

from sojourn_server.cli import main
from tests.chaos import sabotage
from tests.harness import lasting_port

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        __name__,
        "sojourn_server.cli.serve",
        "sojourn_server.models.remote",
        "sojourn_server.tools.python",
        "sojourn_server.store.cluster",
        "httpx_aiohttp",
    ]
)


class ForkedServer:
    def __init__(self, folder, config, env, without):
        self.config = folder / "sojourn.toml"
        self.config.write_text(config)
        self.address, self.log = f"127.0.0.1:{lasting_port()}", folder / "server.log"
        self._arguments = self.address, self.log, env, without

    def start(self):
        ours, stdout = FORKS.Pipe(duplex=False)
        self._process = FORKS.Process(target=_serve, args=(stdout, *self._arguments))
        with stdout:
            self._process.start()
        with ours, open(ours.fileno(), "rb", closefd=False) as lines:
            assert b"listening" in lines.readline(), self.log.read_text()

    def signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()


def _serve(stdout, address, log, env, without):
    os.chdir(log.parent)
    os.environ.update(env)
    sys.stdout = os.fdopen(stdout.fileno(), "w")
    sys.stderr = log.open("a", buffering=1)
    os.dup2(sys.stderr.fileno(), 2)
    if without:
        getattr(sabotage, without)()
    sys.argv[1:] = "serve", "--listen", address
    main()
