"""Which web pages may call a server. test_security.py has a key together with a list of origins."""

import contextlib
import http.client
import json

import pytest

from tests.serving.harness import COMPLETIONS, completion

ALLOWED = "Access-Control-Allow-Origin"
PAGE = "https://page.example"


def reply(server, method, path, headers):
    body = json.dumps(completion("a", max_tokens=1)) if method == "POST" else None
    with contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.headers[ALLOWED], response.read().decode()


def status_by_name(server, host):
    return reply(server, "GET", "/metrics/experts", {"Host": host})[0]


@pytest.mark.parametrize(
    "origin",
    ["http://localhost", "https://app.localhost:5173", "http://127.8.0.1:81", "http://[::1]:3000"],
)
def test_without_a_key_a_page_from_this_machine_may_call(server, origin):
    assert reply(server, "POST", COMPLETIONS, {"Origin": origin})[:2] == (200, origin)


@pytest.mark.parametrize(
    "origin",
    [PAGE, "null", "http://localhost.example", "http://127.0.0.1.example:80", "http://10.0.0.1"],
)
def test_without_a_key_any_other_page_is_refused_before_its_body(server, origin):
    preflight = {"Access-Control-Request-Method": "POST"}
    unsent = {"Content-Type": "text/plain", "Content-Length": "100000"}
    for method, headers in [("OPTIONS", preflight), ("POST", unsent), ("GET", {})]:
        status, allowed, text = reply(server, method, COMPLETIONS, {"Origin": origin, **headers})
        assert (status, allowed, "--allowed-origins" in text) == (403, None, True)


def test_a_site_that_points_its_name_at_this_machine_reads_nothing(server):
    assert status_by_name(server, f"site.example:{server.port}") == 403
    assert status_by_name(server, f"local.site.example.:{server.port}") == 403
    for name in ("localhost", "10.1.2.3", "[::1]", "gpu-box", "host.docker.internal"):
        assert status_by_name(server, f"{name}:{server.port}") == 200
    for proxy in ("llm.example", "llm.example:8443"):
        assert status_by_name(server, proxy) == 200


def test_beyond_loopback_a_rebound_page_is_told_from_a_program(conclave, model):
    server = conclave.serve(model, "--host", "0.0.0.0")
    own = f"site.example:{server.port}"
    page = {"Accept-Language": "", "User-Agent": "curl/8.5.0"}  # the most that a script can change

    def status(host, headers, path="/cluster"):
        return reply(server, "GET", path, {"Host": host, **headers})[0]

    assert status(own, page) == status(own, page, "/metrics/experts") == 403
    assert status("site.example:9000", page) == 403  # as behind docker run -p 9000:8000
    assert status(own, page, "/health") == status(own, page, "/metrics") == 200
    assert status(own, {"User-Agent": "Prometheus/3.1"}) == 200
    assert status(own, {"Accept-Language": "*", "Sec-Fetch-Mode": "cors"}) == 200  # Node, or HTTPS
    for host in ("llm.example", f"10.1.2.3:{server.port}", f"llm.team.svc:{server.port}"):
        assert status(host, page) == 200


def test_a_list_of_origins_replaces_this_machine(conclave, model):
    server = conclave.serve(model, "--allowed-origins", '["https://Page.example:443/"]')
    assert reply(server, "POST", COMPLETIONS, {"Origin": PAGE})[:2] == (200, PAGE)
    assert reply(server, "POST", COMPLETIONS, {"Origin": "http://localhost"})[0] == 403
    assert status_by_name(server, f"page.example:{server.port}") == 200
    assert status_by_name(server, f"site.example:{server.port}") == 403


@pytest.mark.parametrize("flags", [("--api-key", "key"), ("--allowed-origins", '["*"]')])
def test_a_key_or_a_star_lets_every_page_call(conclave, model, flags):
    server = conclave.serve(model, *flags)
    headers = {"Origin": PAGE, "Authorization": "Bearer key"}
    assert reply(server, "POST", COMPLETIONS, headers)[:2] == (200, "*")
    assert reply(server, "GET", "/health", {"Host": f"site.example:{server.port}"})[0] == 200
