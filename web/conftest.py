"""A development cluster, and a page in Debian's Chromium that must log no error."""

import json
import os
import re
import shlex
import subprocess
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
from playwright.sync_api import Browser, ConsoleMessage, Page, expect, sync_playwright

ALLOT = Path(os.environ.get("ALLOT", "target/debug/allot")).resolve()
DEADLINE_S = 90
expect.set_options(timeout=DEADLINE_S * 1000)


class Cluster:
    """`allot dev`, in a home of its own."""

    def __init__(self, home: Path, flags: str, settings: dict[str, str] | None = None) -> None:
        self.home = home
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "ALLOT_CONFIG": str(home / "c/client.toml")}
        log = home / "dev.log"
        with log.open("w") as stderr:
            line = [str(ALLOT), *f"dev --port 0 --dir c {flags}".split()]
            self.process = subprocess.Popen(line, cwd=home, env=self.env | (settings or {}), stderr=stderr)
        deadline = time.monotonic() + DEADLINE_S
        while not (link := re.search(r"(http\S+#sign-in=\w+)\n", log.read_text())):
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        self.link: str = link[1]
        client = tomllib.loads((home / "c/client.toml").read_text())
        self.servers: list[str] = client["servers"]
        self.token: str = client["token"]

    def run(self, line: str, *, token: str | None = None) -> str:
        env = self.env | {"ALLOT_TOKEN": token or self.token}
        return subprocess.check_output([ALLOT, *shlex.split(line)], cwd=self.home, env=env, text=True).strip()

    def json(self, line: str) -> Any:
        return json.loads(self.run(f"{line} --json"))

    def apply_queues(self, text: str) -> None:
        (self.home / "queues.toml").write_text(text)
        self.run("queues apply queues.toml")

    def signal(self, member: str, number: int) -> None:
        os.kill(int((self.home / "c" / member / "pid").read_text()), number)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()


class Console:
    """What a page has logged as an error. The browser itself logs each request that fails."""

    def __init__(self, page: Page) -> None:
        self.errors: list[str] = []
        self.expected_failures = "^$"
        page.on("console", self.hear)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: self.errors.append(f"a script ran: {dialog.message}"))

    def hear(self, message: ConsoleMessage) -> None:
        is_expected = message.text.startswith("Failed to load") and re.search(self.expected_failures, message.text)
        if message.type == "error" and not is_expected:
            self.errors.append(message.text)


@pytest.fixture
def cluster(tmp_path: Path, request: pytest.FixtureRequest) -> Iterator[Cluster]:
    started = Cluster(tmp_path, getattr(request, "param", "--servers 1 --agents 1 --resources cpu=4,memory=8Gi"))
    yield started
    started.stop()


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path="/usr/bin/chromium", args=["--no-proxy-server"])


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    with browser.new_context() as context:
        context.set_default_timeout(DEADLINE_S * 1000)
        yield context.new_page()


@pytest.fixture
def console(page: Page) -> Iterator[Console]:
    heard = Console(page)
    yield heard
    assert heard.errors == []
