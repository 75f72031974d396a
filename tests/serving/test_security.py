"""Who may call a server: TLS, API keys and origins. And what it says of their prompts."""

import contextlib
import http.client
import json
import socket
import ssl

import grpc
import openai
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from tests.serving import certificates
from tests.serving.grpc_client import GENERATE, GrpcClient
from tests.serving.harness import (
    CHAT,
    COMPLETIONS,
    PATIENCE_SECONDS,
    Server,
    completion,
    wait_until,
)

KEYS = ("first-key", "second-key")
PAGE = "https://page.example"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A folder in which `ca` vouches for `client`, and through an intermediate for `server`."""
    folder = tmp_path_factory.mktemp("tls")
    certificates.issue(folder, "ca")
    certificates.issue(folder, "stranger")
    certificates.issue(folder, "client", signer="ca")
    certificates.issue(folder, "middle", signer="ca", authority=True)
    certificates.issue(folder, "server", signer="middle", subject="IP:127.0.0.1")
    chain = [(folder / f"{name}.pem").read_text() for name in ("server", "middle")]
    (folder / "chain.pem").write_text("".join(chain))
    return folder


def tls_flags(pem):
    return ("--ssl-certfile", pem / "chain.pem", "--ssl-keyfile", pem / "server.key")


def tls_context(pem, holder=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(pem / "ca.pem")
    if holder:
        context.load_cert_chain(pem / f"{holder}.pem", pem / f"{holder}.key")
    return context


def tls_credentials(pem, holder=None):
    files = ["ca.pem", *([f"{holder}.key", f"{holder}.pem"] if holder else [])]
    return grpc.ssl_channel_credentials(*((pem / name).read_bytes() for name in files))


def use_tls(server, context, **options):
    server.dial = lambda address, timeout: context.wrap_socket(
        socket.create_connection(address, timeout), server_hostname=address[0], **options
    )


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def code_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def is_healthy(channel):
    with channel:
        check = VllmEngineStub(channel).HealthCheck
        return code_of(lambda: check(vllm.HealthCheckRequest(), timeout=PATIENCE_SECONDS)) == "OK"


@pytest.fixture(scope="module")
def guarded(new_launcher, model, pem):
    with new_launcher() as launcher:
        flags = ("--api-key", *KEYS, "--allowed-origins", json.dumps([PAGE]))
        server = launcher.serve(model, *tls_flags(pem), *flags, "--enable-log-requests")
        use_tls(server, tls_context(pem))
        yield server


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_openai_package_streams_over_tls_with_either_key(guarded, model, pem):
    assert guarded.url.startswith("https://")
    request = {"model": str(model), "prompt": "a", "temperature": 0, "max_tokens": 40}
    with openai.DefaultHttpxClient(verify=tls_context(pem)) as pool:
        first, second, wrong = (
            openai.OpenAI(base_url=f"{guarded.url}/v1", api_key=key, http_client=pool).completions
            for key in (*KEYS, "first-keys")
        )
        chunks = first.create(**request, stream=True)
        assert (
            "".join(c.choices[0].text for c in chunks) == second.create(**request).choices[0].text
        )
        with pytest.raises(openai.AuthenticationError):
            wrong.create(**request)


def test_tls_carries_large_bodies_and_notices_a_hang_up(guarded):
    tokens = list(range(40, 140)) * 10_000
    _, short = guarded.request("/detokenize", {"tokens": tokens[:100]}, bearer(KEYS[0]))
    status, long = guarded.request("/detokenize", {"tokens": tokens}, bearer(KEYS[0]))
    assert (status, json.loads(long)["prompt"]) == (200, json.loads(short)["prompt"] * 10_000)

    with guarded.send(COMPLETIONS, completion([5], max_tokens=100_000), bearer(KEYS[0])):
        wait_until(lambda: guarded.metric("num_requests_running") == 1)
    guarded.wait_until_idle()


def test_a_key_guards_every_route_but_health_and_metrics(guarded):
    for path in ("/v1/models", "/v1/models/a", "/cluster", "/tokenizer_info", "/metrics/experts"):
        assert guarded.request(path)[0] == 401
    for path in (COMPLETIONS, CHAT, "/invocations", "/tokenize", "/detokenize"):
        assert guarded.request(path, {})[0] == 401
    for path in (
        "/health",
        "/health_generate",
        "/ping",
        "/live",
        "/version",
        "/metrics",
    ):
        assert guarded.request(path)[0] == 200


@pytest.mark.parametrize("expect", ["", "Expect: 100-continue\r\n"], ids=["plain", "expecting"])
@pytest.mark.parametrize(("path", "status"), [(COMPLETIONS, 401), ("/x", 404), ("/live", 405)])
def test_the_route_and_key_are_checked_before_the_body(guarded, expect, path, status):
    with guarded.connect() as connection, connection.makefile("rb") as reader:
        connection.sendall(f"POST {path} HTTP/1.1\r\n{expect}Content-Length: 9\r\n\r\n".encode())
        assert int(reader.readline().split()[1]) == status
        assert http.client.parse_headers(reader)["Connection"] == "close"
        assert json.loads(reader.read())["error"]["code"] == status


def test_a_client_that_sends_its_whole_body_first_still_reads_its_401(guarded):
    status, text = guarded.request(COMPLETIONS, bytes(16 << 20))
    assert (status, json.loads(text)["error"]["type"]) == (401, "AuthenticationError")


def test_a_key_guards_every_grpc_method_but_health(guarded, pem):
    client = GrpcClient(guarded, credentials=tls_credentials(pem))

    def code(method, headers):
        name = f"{method.containing_service.full_name}/{method.name}"
        finish = list if method.server_streaming else id
        return code_of(lambda: finish(client.call(name, {}, metadata=[*headers.items()])))

    for service in ("conclave.v1.Inference", "vllm.grpc.engine.VllmEngine"):
        for method in client.pool.FindServiceByName(service).methods:
            refusal = "OK" if method.name == "HealthCheck" else "UNAUTHENTICATED"
            assert code(method, {}) == code(method, bearer("first")) == refusal
            assert {code(method, bearer(key)) for key in KEYS} <= {"OK", "INVALID_ARGUMENT"}


def test_a_tls_server_serves_nothing_in_the_clear(guarded):
    plain = contextlib.closing(http.client.HTTPConnection(guarded.host, guarded.port))
    with plain as connection:
        connection.request("GET", "/health")
        with pytest.raises((ConnectionError, http.client.BadStatusLine)):
            connection.getresponse()
    assert not is_healthy(grpc.insecure_channel(guarded.grpc_address))


@pytest.mark.parametrize(("policy", "admitted"), [(1, {None, "client"}), (2, {"client"})])
def test_client_certificates(conclave, model, pem, policy, admitted):
    flags = ("--ssl-ca-certs", pem / "ca.pem", "--ssl-cert-reqs", policy)
    server = conclave.serve(model, *tls_flags(pem), *flags)

    def answers(holder):
        use_tls(server, tls_context(pem, holder))
        with contextlib.suppress(ssl.SSLError, ConnectionError):
            return server.request("/health")[0] == 200
        return False

    for holder in (None, "stranger", "client"):
        channel = grpc.secure_channel(server.grpc_address, tls_credentials(pem, holder))
        assert answers(holder) == is_healthy(channel) == (holder in admitted), holder

    context, session = tls_context(pem, "client"), None
    for resumed in (False, True):
        use_tls(server, context, session=session)
        with server.send("/health") as connection:
            assert connection.getresponse().status == 200
            assert connection.sock.session_reused == resumed
            session = connection.sock.session


def cors_reply(server, method, headers):
    with contextlib.closing(http.client.HTTPConnection(server.host, server.port)) as connection:
        connection.sock = server.connect()
        connection.request(method, "/v1/models", headers=headers)
        response = connection.getresponse()
        return response.status, response.headers


def test_only_allowed_origins_may_read_a_response(guarded):
    allowed = "Access-Control-Allow-Origin"
    intent = {"Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": "x-a, x-b"}
    status, headers = cors_reply(guarded, "OPTIONS", {"Origin": PAGE, **intent})
    assert (status, headers[allowed]) == (200, PAGE)
    assert headers["Access-Control-Allow-Headers"] == "x-a, x-b"
    # Nearly as long as a request's header may be.
    longest = {**intent, "Access-Control-Request-Headers": "x" * 65_300}
    status, headers = cors_reply(guarded, "OPTIONS", {"Origin": PAGE, **longest})
    assert (status, headers["Access-Control-Allow-Headers"]) == (200, "x" * 65_300)
    status, headers = cors_reply(guarded, "GET", {"Origin": PAGE})
    assert (status, headers[allowed]) == (401, PAGE)

    other = {"Origin": f"{PAGE}.test"}
    status, headers = cors_reply(guarded, "OPTIONS", {**other, **intent})
    assert (status, headers[allowed]) == (403, None)
    status, headers = cors_reply(guarded, "GET", {**other, **bearer(KEYS[0])})
    assert (status, headers[allowed]) == (403, None)


def listening(program):
    return {each.laddr for each in program.process.net_connections() if each.status == "LISTEN"}


def test_the_grpc_port_can_be_turned_off(conclave, model, server):
    program = conclave.start_serving(model, "--disable-grpc")
    port = int(program.wait_for_log(r":(\d+), without gRPC")[1])
    assert len(listening(program)) == len(listening(server.program)) - 1
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", COMPLETIONS, json.dumps(completion("a")))
        assert connection.getresponse().status == 200
    program.process.terminate()
    assert program.exit_status() == 0


def test_vllms_grpc_flag_keeps_http_on_this_machine(conclave, model):
    flags = ("--grpc", "--host", "127.0.0.2", "--port", 0, "--device", "cpu", "--threads", 1)
    server = Server(conclave.start("serve", model, *flags))
    assert (server.host, server.grpc_address.partition(":")[0]) == ("127.0.0.1", "127.0.0.2")
    assert "--disable-grpc" in conclave.run("serve", model, *flags, "--disable-grpc").stderr


def test_the_log_holds_no_prompt_output_or_key(guarded, pem):
    secret = "xyzzy"
    messages = [{"role": "user", "content": secret}]
    for path, body, status in [
        (COMPLETIONS, {"prompt": secret, "echo": True, "stop": secret}, 200),
        (COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": secret}}, 200),
        (COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": f"({secret}"}}, 400),
        (COMPLETIONS, {"prompt": secret, "temperature": secret}, 400),
        (COMPLETIONS, b'{"prompt": "%s' % secret.encode(), 400),
        (CHAT, {"messages": messages, "max_tokens": 2}, 200),
        (CHAT, {"messages": messages, "model": secret}, 404),
        ("/tokenize", {"prompt": secret}, 200),
    ]:
        assert guarded.request(path, body, bearer(KEYS[0]))[0] == status, body
    client = GrpcClient(guarded, credentials=tls_credentials(pem))
    not_utf8 = b"\x0a\x06%s\xff" % secret.encode()
    replies = client.call(GENERATE, not_utf8, metadata=[*bearer(KEYS[0]).items()])
    assert code_of(lambda: list(replies)) == "INTERNAL"
    log = guarded.program.log()
    assert "tokens of prompt" in log
    assert not [word for word in (secret, *KEYS) if word in log]
