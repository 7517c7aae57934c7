"""Who may use the dashboard, and the command that serves it."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import psutil
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import walq
from walq.dashboard import create_app
from walq.dashboard.actions import ACTIONS

from ..support.harness import BIN
from .test_pages import PAGES, TOKEN, visit, words

PAUSE = "/actions/pause?queue=default"
OWN = {"Origin": "http://localhost"}


@contextmanager
def serving(project, *arguments, **environment):
    """Run `walq dashboard` on a free port, and give the process and the link that it prints."""
    project.client.storage.connect()
    command = [BIN / "walq", "dashboard", "--config", project.config, "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.fixture
def stranger(client):
    return TestClient(create_app(client, token=TOKEN), "http://localhost")


def test_nothing_is_shown_or_changed_without_the_token(client, stranger):
    job = walq.ref("private.task").enqueue()
    for path in [*PAGES, f"/jobs/{job.id}", f"/jobs/{job.id}.json", "/?token=", f"/?token={TOKEN}x", "/?token=é"]:
        response = stranger.get(path, headers={"Authorization": "Bearer wrong"})
        assert response.status_code == 401 and "private" not in response.text
    assert stranger.post(PAUSE, headers=OWN).status_code == 401
    assert "not this dashboard's token" in words(stranger.post("/sign-in", data={"token": "no"}, headers=OWN), 401)
    assert stranger.post("/sign-in", content=b"x" * 100_000, headers=OWN).status_code == 413
    assert client.storage.paused() == [] and not stranger.cookies


def test_a_link_trades_its_token_for_a_cookie_until_signing_out(stranger):
    response = stranger.get(f"/jobs?state=failed&token={TOKEN}")
    assert (response.status_code, response.url) == (200, "http://localhost/jobs?state=failed")
    cookie = response.history[0].headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie and TOKEN not in cookie
    assert stranger.post("/sign-out", headers=OWN).status_code == 401


def test_a_cookie_expires_and_cannot_be_prolonged(stranger, monkeypatch):
    assert stranger.get(f"/?token={TOKEN}").status_code == 200
    ((name, value),) = stranger.cookies.items()
    expiry, _, signature = value.partition(".")
    assert stranger.get("/", headers={"Cookie": f"{name}={int(expiry) + 1}.{signature}"}).status_code == 401
    monkeypatch.setattr("walq.dashboard.access.time", SimpleNamespace(time=lambda: int(expiry)))
    assert stranger.get("/").status_code == 401


@pytest.mark.parametrize("then", ["//other.invalid/", "https://other.invalid/", "@other.invalid", "\\other.invalid"])
def test_signing_in_never_leads_to_another_host(stranger, then):
    response = stranger.post("/sign-in", data={"token": TOKEN, "then": then}, headers=OWN, follow_redirects=False)
    assert response.next_request.url.host == "localhost"


def test_only_known_hosts_are_answered(client):
    web = visit(client, hosts=["Jobs.Example.com"])
    statuses = {"localhost:1": 200, "[::1]:80": 200, "jobs.example.com": 200, "localhost.invalid": 400, "": 400}
    assert {host: web.get("/", headers={"Host": host}).status_code for host in statuses} == statuses


def test_changes_need_a_post_from_the_dashboard_itself(client, stranger):
    stranger.get(f"/?token={TOKEN}")
    assert stranger.get(PAUSE).status_code == 405
    for origin in ({}, {"Origin": "null"}, {"Origin": "http://localhost:81"}, {"Origin": "http://other.invalid"}):
        assert stranger.post(PAUSE, headers=origin).status_code == 403
    assert client.storage.paused() == []
    assert stranger.post(PAUSE, headers=OWN).status_code == 200
    assert client.storage.paused() == [("queue", "default")]


def test_read_only_mode_offers_and_allows_no_change(client):
    job = walq.ref("some.task").enqueue()
    client.schedule("hourly", "some.task", walq.Every("1h"))
    web = visit(client, read_only=True)
    for path in [*PAGES, "/jobs?state=pending", f"/jobs/{job.id}"]:
        response = web.get(path)
        assert response.status_code == 200 and "/actions/" not in response.text
    for action in ACTIONS:
        assert "read-only" in words(web.post(f"/actions/{action}?id={job.id}"), 403)
    assert job.refresh().state == "pending"


def test_every_answer_forbids_inline_code_and_framing(client, stranger):
    for response in (stranger.get("/"), stranger.get("/static/main.js"), *map(visit(client).get, ("/", "/nowhere"))):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert response.headers["x-content-type-options"] == "nosniff"


@pytest.mark.parametrize("options", [{"token": ""}, {"token": None}, {"token": "short"}, {"hosts": ["https://a.b"]}])
def test_a_weak_token_or_a_bad_host_is_refused(client, options):
    with pytest.raises(walq.ConfigError, match=r"at least 16|not a host name"):
        create_app(client, **{"token": TOKEN} | options)


def test_mounted_under_a_prefix_every_link_stays_under_it(client):
    walq.ref("some.task").enqueue()
    site = TestClient(Starlette(routes=[Mount("/ops/queue", create_app(client, token=TOKEN))]), "https://localhost")
    response = site.get(f"/ops/queue/?token={TOKEN}")
    assert re.search("Path=/ops/queue/;.*Secure", response.history[0].headers["set-cookie"])
    text = "".join(site.get(f"/ops/queue{path}").text for path in PAGES)
    links = set(re.findall(r'(?:href|src|action)="([^"#]+)', text))
    assert len(links) > 20 and [link for link in links if not link.startswith("/ops/queue/")] == []
    assert {site.get(link).status_code for link in links if "/sign-out" not in link and "/actions/" not in link} == {
        200
    }


def test_the_command_listens_on_loopback_and_prints_a_link_that_signs_in(project):
    project.write("raise RuntimeError('the dashboard must not import this')")
    with serving(project) as (process, link), httpx.Client(follow_redirects=True, trust_env=False) as http:
        listening = [c.laddr.ip for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
        assert listening == ["127.0.0.1"]
        assert http.get(link.partition("?")[0]).status_code == 401
        assert "Overview" in words(http.get(link))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0


def test_the_command_takes_its_options_and_never_prints_a_given_token(sqlite_project):
    options = ("--read-only", "--allow-host", "jobs.example.com")
    with serving(sqlite_project.write(""), *options, WALQ_DASHBOARD_TOKEN=TOKEN) as (_, link):
        assert TOKEN not in link
        headers = {"Authorization": f"Bearer {TOKEN}", "Host": "jobs.example.com"}
        assert "read-only" in words(httpx.post(link + PAUSE[1:], headers=headers, trust_env=False), 403)


def test_the_command_names_a_taken_port_and_a_missing_extra(sqlite_project):
    sqlite_project.write("").client.storage.connect()

    def run(prelude, *arguments):
        command = [sys.executable, "-c", f"import sys, walq.cli; {prelude}; walq.cli.main()", "dashboard", *arguments]
        return subprocess.run(command, cwd=sqlite_project.folder, capture_output=True, text=True, timeout=60)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run("pass", "--port", str(taken.getsockname()[1]))
    assert done.returncode == 1 and "in use" in done.stderr and "--port" in done.stderr
    for library in ("uvicorn", "jinja2"):
        done = run(f"sys.modules[{library!r}] = None", "--port", "0")
        assert done.returncode == 78 and 'pip install ".[dashboard]"' in done.stderr
