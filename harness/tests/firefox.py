"""The locked Firefox, driven over WebDriver. It is installed on first use."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import time

from rankwise._provision import install

# It opens only files, so it is given no way to look up a host.
_PREFERENCES = {"network.dns.disabled": True, "network.proxy.type": 0}


class Firefox:
    def __init__(self, port, prefix):
        self._port, self._session = port, "/session"
        options = {"binary": str(prefix / "bin/FirefoxApp/firefox"), "args": ["-headless"]}
        wanted = {"moz:firefoxOptions": {**options, "prefs": _PREFERENCES}}
        self._session += "/" + self._post("", capabilities={"alwaysMatch": wanted})["sessionId"]

    def _post(self, path, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port, 300)) as link:
            link.request("POST", self._session + path, json.dumps(body))
            response = link.getresponse()
            value = json.load(response)["value"]
        assert response.status == 200, value
        return value

    def open(self, path):
        self._post("/url", url=path.as_uri())

    def evaluate(self, expression):
        return self._post("/execute/sync", script=f"return {expression}", args=[])

    def each(self, selector, expression="e.textContent.trim()"):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.map(e => {expression})")

    def click(self, selector):
        (element,) = self._post("/element", using="css selector", value=selector).values()
        self._post(f"/element/{element}/click")


@contextlib.contextmanager
def firefox(folder):
    prefix, log = install.environment("browser"), folder / "geckodriver.log"
    variables = {"HOME": str(folder), "TMPDIR": str(folder), "LD_LIBRARY_PATH": f"{prefix}/lib"}
    with log.open("w") as output:
        driver = subprocess.Popen(
            [prefix / "bin/geckodriver", "--port=0", "--websocket-port=0"],
            env=os.environ | variables,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 120
        while not (found := re.search(r"Listening on 127.0.0.1:(\d+)\n", log.read_text())):
            assert driver.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        yield Firefox(int(found[1]), prefix)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)
        driver.wait()
        print(log.read_text(), file=sys.stderr)
