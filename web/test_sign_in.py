"""Signing in at a real OpenID provider, `oidc-provider-mock`, in the dashboard and with `allot login`."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest
from conftest import ALLOT, DEADLINE_S, Cluster, Console
from playwright.sync_api import Page, expect

pytestmark = pytest.mark.usefixtures("console")
USERS = [
    {"sub": "first", "preferred_username": "ana", "groups": ["ml"]},
    {"sub": "second", "preferred_username": "admin"},
]


def await_match(pattern: str, log: Path, process: subprocess.Popen[bytes]) -> str:
    deadline = time.monotonic() + DEADLINE_S
    while not (found := re.search(pattern, log.read_text())):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.05)
    return found[1]


@pytest.fixture
def issuer(tmp_path: Path) -> Iterator[str]:
    log = tmp_path / "provider.log"
    line = ["oidc-provider-mock", "--host=127.0.0.1", "--port=0", "--require-nonce=true"]
    line += [f"--user-claims={json.dumps(user)}" for user in USERS]
    with log.open("w") as output, subprocess.Popen(line, stdout=output, stderr=output) as process:
        try:
            yield await_match(r"running on (http://127\.0\.0\.1:\d+) ", log, process)
        finally:
            process.terminate()


@pytest.fixture
def cluster(tmp_path: Path, issuer: str, page: Page) -> Iterator[Cluster]:
    # The provider's page links a style sheet on the internet.
    page.route(re.compile(r"^https://"), lambda route: route.fulfill(content_type="text/css", body=""))
    (tmp_path / "secret").write_text("hush")
    settings = {
        "ALLOT_OIDC_ISSUER": issuer,
        "ALLOT_OIDC_CLIENT_ID": "allot",
        "ALLOT_OIDC_CLIENT_SECRET_FILE": str(tmp_path / "secret"),
    }
    started = Cluster(tmp_path, "--servers 1 --agents 0", settings)
    try:
        started.apply_queues("[queue.other]\n[queue.ml]\nsubmit = ['@ml']")
        yield started
    finally:
        started.stop()


def choose_user(page: Page, subject: str) -> None:
    page.get_by_role("button", name=subject, exact=True).click()


def test_the_dashboard_signs_in_by_redirect_and_sets_no_cookie(page: Page, console: Console, cluster: Cluster) -> None:
    console.expected_failures = "403|404"
    page.goto(f"{cluster.servers[0]}/sign-in?code=planted&state=guess")
    expect(page.get_by_role("alert")).to_contain_text("did not begin")

    page.goto(f"{cluster.servers[0]}/nodes")
    page.get_by_role("button", name="Use single sign-on").click()
    choose_user(page, "second")
    expect(page.get_by_role("alert")).to_contain_text("belongs to an admin")

    page.get_by_role("button", name="Use single sign-on").click()
    choose_user(page, "first")
    expect(page.locator(".who")).to_contain_text("ana")
    assert page.url == f"{cluster.servers[0]}/nodes"
    assert page.context.cookies() == []
    cluster.run("submit -q ml -- true", token=page.evaluate("JSON.parse(localStorage['allot.session']).token"))

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert [token for token in cluster.json("token ls") if token["user"] == "ana"] == []


def test_the_command_line_signs_in_through_a_browser(page: Page, console: Console, cluster: Cluster) -> None:
    console.expected_failures = "404"
    home = cluster.home / "ana"
    home.mkdir()
    env = {"PATH": cluster.env["PATH"], "HOME": str(home)}
    log = home / "login.log"
    line = [str(ALLOT), "login", "--servers", cluster.servers[0]]
    with log.open("w") as stderr, subprocess.Popen(line, env=env, stderr=stderr) as login:
        try:
            page.goto(await_match(r"\n(http\S+)\n", log, login))
            choose_user(page, "first")
            expect(page.get_by_text("go back to the terminal")).to_be_visible()
            assert login.wait(DEADLINE_S) == 0, log.read_text()
        finally:
            login.kill()
    whoami = json.loads(subprocess.check_output([ALLOT, "whoami", "--json"], env=env))
    assert whoami == {"user": "ana", "groups": ["ml"], "role": "user"}
    subprocess.run([ALLOT, "submit", "-q", "ml", "--", "true"], env=env, cwd=home, check=True)
