"""A real Dagster web server and daemon on loopback."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.request


def wait_for(find, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(1)
    return found


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, query, **variables):
        body = json.dumps({"query": query, "variables": variables}).encode()
        headers = {"Content-Type": "application/json"}
        with self._opener.open(
            urllib.request.Request(f"{self.url}/graphql", body, headers)
        ) as reply:
            (answer,) = json.load(reply)["data"].values()
        return answer


@contextlib.contextmanager
def serve(command, *, port, log, env, cwd=None):
    server = Server(port)

    def loaded():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(OSError):
            return server.ask("{ assetNodes { id } }")

    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            cwd=cwd,
            env=os.environ | env,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        wait_for(loaded, f"the code location; see {log}")
        yield server
    finally:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
