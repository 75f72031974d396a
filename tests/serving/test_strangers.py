"""What someone without credentials can cost the two gRPC ports, with and without TLS."""

import contextlib
import itertools
import socket
import ssl
import threading

import grpc
import pytest

from tests.serving import certificates, http2
from tests.serving.grpc_client import GENERATE, GrpcClient
from tests.serving.harness import ANY_PORTS, PATIENCE_SECONDS, Server, wait_until
from tests.serving.http2 import frame
from tests.serving.manual_cluster import start_coordinator, start_worker

MIB = 1 << 20
JOIN = "conclave.control.Control/Join"
CHECK, WATCH = "grpc.health.v1.Health/Check", "grpc.health.v1.Health/Watch"
REFLECT = "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
KEY = {"authorization": "Bearer key"}
EMPTY_MESSAGE = bytes(5)


class Cluster:
    """A coordinator with a key and a token, and its one worker."""

    def __init__(self, launcher, model, folder, *flags, tls=False):
        (folder / "token").write_text("token")
        shared = ["--cluster-token-file", folder / "token"]
        self._context = self.credentials = None
        if tls:
            certificates.issue(folder, "own", subject="IP:127.0.0.1")
            pem, key = folder / "own.pem", folder / "own.key"
            shared += ["--control-tls-cert", pem, "--control-tls-key", key, "--control-tls-ca", pem]
            flags += ("--ssl-certfile", pem, "--ssl-keyfile", key)
            self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            self._context.load_verify_locations(pem)
            self._context.load_cert_chain(pem, key)
            self.credentials = grpc.ssl_channel_credentials(pem.read_bytes())
        flags += (*shared, "--api-key", "key")
        self.program, control = start_coordinator(launcher, model, *flags, ranks=1)
        start_worker(launcher, control, *shared)
        self.server = Server(self.program)
        self.ports = {"control": control, "client": self.server.grpc_port}

    def dial(self, port="client", data=http2.GREETING):
        connection = socket.create_connection(("127.0.0.1", self.ports[port]), PATIENCE_SECONDS)
        if self._context:
            connection = self._context.wrap_socket(connection, server_hostname="127.0.0.1")
        connection.sendall(data)
        return connection

    def client(self):
        return GrpcClient(self.server, self.credentials, [("grpc.use_local_subchannel_pool", 1)])

    def assert_unharmed(self):
        request = {"text": "a", "sampling": {"max_tokens": 2, "ignore_eos": True}}
        replies = self.client().call(GENERATE, request, metadata=[*KEY.items()])
        assert sum(len(reply.token_ids) for reply in replies) == 2
        assert "was lost" not in self.program.log()


@pytest.fixture(scope="module", params=["plain", "tls"])
def cluster(request, new_launcher, model, tmp_path_factory):
    with new_launcher() as launcher:
        yield Cluster(launcher, model, tmp_path_factory.mktemp("pem"), tls=request.param == "tls")


def streams():
    return itertools.count(1, 2)


def one_huge_header(method):
    start = http2.header_block(method) + b"\0\1a" + http2.integer(1 << 30, 7)
    yield frame(http2.HEADERS, 0, 1, start)
    yield from itertools.repeat(frame(http2.CONTINUATION, 0, 1, b"a" * http2.FRAME_BYTES))


def empty_continuations(method):
    yield frame(http2.HEADERS, 0, 1, http2.header_block(method))
    yield from itertools.repeat(frame(http2.CONTINUATION, 0, 1))


def headers_that_expand(method):
    """A field of 4,000 bytes goes into HPACK's table, and each further byte repeats it."""
    block = http2.header_block(method) + b"\x40\1a" + http2.integer(4000, 7) + b"a" * 4000
    return (frame(http2.HEADERS, http2.END_HEADERS, n, block + b"\xbe" * 9000) for n in streams())


def endless_message(method):
    yield http2.opening(method) + frame(http2.DATA, 0, 1, b"\0" + (32 * MIB).to_bytes(4))
    yield from itertools.repeat(frame(http2.DATA, 0, 1, bytes(http2.FRAME_BYTES)))


def resets(method):
    cancel = (8).to_bytes(4)
    return (http2.opening(method, n) + frame(http2.RST_STREAM, 0, n, cancel) for n in streams())


FLOODS = {
    "one huge header": one_huge_header,
    "empty continuations": empty_continuations,
    "headers that expand": headers_that_expand,
    "endless message": endless_message,
    "resets": resets,
    "calls": lambda method: (http2.opening(method, n) for n in streams()),
    "pings": lambda _: itertools.repeat(frame(http2.PING, payload=bytes(8))),
    "settings": lambda _: itertools.repeat(frame(http2.SETTINGS)),
    "empty data": lambda _: itertools.repeat(frame(http2.DATA, 0, 1)),
    "unknown frames": lambda _: itertools.repeat(frame(0xEE)),
}


def pour(connection, frames, most_bytes):
    while most_bytes > 0:
        connection.sendall(batch := b"".join(itertools.islice(frames, 100)))
        most_bytes -= len(batch)


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_closes_its_connection_and_harms_nobody(cluster, flood):
    before = cluster.program.process.memory_info().rss
    for port, method in [("client", GENERATE), ("client", CHECK), ("control", JOIN)]:
        with cluster.dial(port) as connection, pytest.raises((ConnectionError, ssl.SSLError)):
            # The kernel takes some megabytes on the server's behalf.
            pour(connection, FLOODS[flood](method), 128 * MIB)
    assert cluster.program.process.memory_info().rss - before < 32 * MIB
    cluster.assert_unharmed()


@pytest.fixture(scope="module")
def unguarded(new_launcher, model):
    """A coordinator with no key and no token, its two ports, and a method of each."""
    with new_launcher() as launcher:
        program, control = start_coordinator(launcher, model, ranks=1)
        start_worker(launcher, control)
        server = Server(program)
        yield server, {CHECK: server.grpc_port, JOIN: control}


def assert_answers(address):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        assert channel.unary_unary(f"/{CHECK}")(b"", timeout=PATIENCE_SECONDS) == b"\x08\x01"


@pytest.mark.parametrize("flood", ["one huge header", "pings", "settings", "resets", "calls"])
def test_a_port_that_is_open_to_all_also_ends_a_flood(unguarded, flood):
    server, ports = unguarded
    for method, port in ports.items():
        with socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS) as connection:
            connection.sendall(http2.GREETING)
            if flood in ("pings", "settings"):
                connection.sendall(http2.opening(method))
            with pytest.raises(ConnectionError):
                pour(connection, FLOODS[flood](method), 128 * MIB)
    assert_answers(server.grpc_address)
    assert "was lost" not in server.program.log()


def refusals_of(connection, calls):
    """Sends the calls while it reads, and counts those that the port had no room for."""
    last = frame(http2.PING, payload=b"the last")
    sender = threading.Thread(target=connection.sendall, args=[http2.GREETING + calls + last])
    sender.start()
    if isinstance(connection, ssl.SSLSocket):
        sender.join()  # OpenSSL cannot read and write one connection on two threads
    count = 0
    for kind, _, _, payload in http2.frames_from(connection):
        count += b"too many calls" in payload
        if kind == http2.PING and payload == b"the last":
            sender.join()
            return count
    raise AssertionError("the connection was closed")


def test_whole_calls_count_until_they_end_and_over_all_connections(conclave, model):
    """With their metadata, 640 MiB is about 4,700 of these."""
    server = conclave.serve(model)
    block = http2.header_block(WATCH)
    remembered = b"\x40\1a" + http2.integer(4000, 7) + b"a" * 4000
    calls = b"".join(
        frame(http2.HEADERS, http2.END_HEADERS, n, block + remembered * (n == 1) + b"\xbe" * 14)
        + frame(http2.DATA, http2.END_STREAM, n, EMPTY_MESSAGE)
        for n in range(1, 6000, 2)
    )
    before = server.program.process.memory_info().rss
    with contextlib.ExitStack() as stack:
        address = (server.host, server.grpc_port)
        dialed = (socket.create_connection(address, PATIENCE_SECONDS) for _ in range(4))
        taken = [3000 - refusals_of(stack.enter_context(each), calls) for each in dialed]
        assert taken[0] > 2000
        assert taken[-1] > 0
        assert sum(taken) < 5500
        assert server.program.process.memory_info().rss - before < 640 * MIB
        assert_answers(server.grpc_address)


def test_a_gateway_needs_no_key_for_thousands_of_streams(server):
    client = GrpcClient(server)
    request = {"text": "a", "sampling": {"max_tokens": 1, "ignore_eos": True}}
    calls = [client.call(GENERATE, request) for _ in range(3000)]
    assert sum(len(reply.token_ids) for call in calls for reply in call) == 3000


def test_strangers_share_an_allowance_of_calls_that_spares_a_probe(conclave, model, tmp_path):
    cluster = Cluster(conclave, model, tmp_path)
    calls = b"".join(itertools.islice(resets(CHECK), 1000))

    def is_turned_away():
        with cluster.dial(data=b"") as connection:
            return refusals_of(connection, calls) > 0

    assert not is_turned_away()
    assert any(is_turned_away() for _ in range(200))
    assert_answers(cluster.server.grpc_address)


def test_idle_reflection_calls_of_strangers_give_way(cluster):
    with contextlib.ExitStack() as stack:
        idle = b"".join(http2.opening(REFLECT, n) for n in range(1, 60, 2))
        oldest, *_ = connections = [stack.enter_context(cluster.dial(data=b"")) for _ in range(4)]
        for connection in connections:
            assert refusals_of(connection, idle) == 0
        resets = (n for kind, _, n, _ in http2.frames_from(oldest) if kind == http2.RST_STREAM)
        assert next(resets) == 1
        reflect = cluster.client().channel.stream_stream(f"/{REFLECT}")
        list_services = b"\x3a\0"

        def lists(metadata):
            with contextlib.suppress(grpc.RpcError):  # the threads take a moment to return
                return b"Inference" in next(reflect(iter([list_services]), metadata=metadata))

        wait_until(lambda: lists([*KEY.items()]) and lists([]))


def test_many_calls_without_the_key_all_learn_why(cluster):
    tokenize = cluster.client().channel.unary_unary("/conclave.v1.Inference/Tokenize")
    calls = [tokenize.future(b"", timeout=PATIENCE_SECONDS) for _ in range(1000)]
    assert {(call.code().name, "API key" in call.details()) for call in calls} == {
        ("UNAUTHENTICATED", True)
    }


@pytest.mark.parametrize("sizes", [[70_000], [30_000] * 3, [900_000]], ids=str)
def test_too_much_metadata_fails_only_its_own_call(cluster, sizes):
    client = cluster.client()
    describe = "conclave.v1.Inference/GetCluster"
    watch = client.call(WATCH, {}, metadata=[*KEY.items()])
    next(watch)
    large = [(f"large{index}", "x" * size) for index, size in enumerate(sizes)]
    with pytest.raises(grpc.RpcError) as caught:
        client.call(describe, {}, metadata=[*large, *KEY.items()])
    assert caught.value.code().name == "RESOURCE_EXHAUSTED"
    assert "metadata is over 64" in caught.value.details()
    assert client.call(describe, {}, metadata=[*KEY.items()]).serving
    assert watch.is_active()
    watch.cancel()


def trailers_on(connection):
    """The undecoded block that ends a call."""
    return next(
        payload
        for kind, flags, _, payload in http2.frames_from(connection)
        if kind == http2.HEADERS and flags & http2.END_STREAM
    )


def test_a_call_is_refused_before_its_message(cluster):
    for port, method, words in [("client", GENERATE, b"API key"), ("control", JOIN, b"token")]:
        with cluster.dial(port, http2.GREETING + http2.opening(method)) as connection:
            assert words in trailers_on(connection)


def test_refused_messages_leave_a_shared_connection_working(cluster):
    client = cluster.client()
    request = {"text": "a", "sampling": {"ignore_eos": True}}
    running = client.call(GENERATE, request, metadata=[*KEY.items()])
    next(running)
    for method, code in [(GENERATE, "UNAUTHENTICATED"), ("a.B/C", "UNIMPLEMENTED")] * 3:
        with pytest.raises(grpc.RpcError) as caught:
            client.channel.unary_unary(f"/{method}")(bytes(20 * MIB), timeout=PATIENCE_SECONDS)
        assert caught.value.code().name == code
    tokens = {"token_ids": [40] * 1000}
    assert client.call("conclave.v1.Inference/Detokenize", tokens, metadata=[*KEY.items()]).text
    assert running.is_active()
    running.cancel()


def test_an_open_method_takes_only_a_small_message(cluster):
    client = cluster.client()
    with pytest.raises(grpc.RpcError) as caught:
        client.call(CHECK, {"service": "a" * MIB})
    assert caught.value.code().name == "INTERNAL"
    assert client.call(CHECK, {}).status == 1


def test_a_header_may_be_padded_and_split_anywhere(cluster):
    block = http2.header_block("conclave.v1.Inference/GetCluster", KEY)
    flags = http2.PADDED | http2.PRIORITY
    data = http2.GREETING + frame(http2.HEADERS, flags, 1, b"\3" + bytes(5) + block[:9] + bytes(3))
    data += frame(http2.CONTINUATION, http2.END_HEADERS, 1, block[9:])
    data += frame(http2.DATA, http2.END_STREAM, 1, EMPTY_MESSAGE)
    with cluster.dial(data=b"") as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in data:
            connection.sendall(bytes([byte]))
        assert any(kind == http2.DATA for kind, *_ in http2.frames_from(connection))


def test_what_is_left_unfinished_is_timed_out_but_a_watch_is_not(conclave, model, tmp_path):
    cluster = Cluster(conclave, model, tmp_path, "--client-timeout-seconds", 1)
    watch = cluster.client().call(WATCH, {})
    next(watch)
    half_a_message = frame(http2.DATA, 0, 1, b"\0\0\0\0\x09a")
    with contextlib.ExitStack() as stack:
        keyed, *strangers = (
            stack.enter_context(cluster.dial(port, data))
            for port, data in [
                ("client", http2.GREETING + http2.opening(GENERATE, 1, KEY) + half_a_message),
                ("client", http2.GREETING + http2.opening(WATCH) + half_a_message),
                ("client", http2.GREETING + http2.opening(CHECK)[:20]),
                ("control", http2.GREETING + http2.opening(JOIN)),
                ("control", http2.GREETING),
                ("control", b""),
            ]
        )
        assert trailers_on(keyed)
        for connection in strangers:
            list(http2.frames_from(connection))
    assert watch.is_active()
    cluster.assert_unharmed()


def test_strangers_who_hold_connections_keep_nobody_out(conclave, model):
    token = ("env", "CONCLAVE_CLUSTER_TOKEN=token")
    flags = (*ANY_PORTS, "--control-port", 0, "--api-key", "key")
    program = conclave.start("coordinator", model, *flags, prefix=("prlimit", "-n256", *token))
    control = program.wait_for_log(r"workers on 127.0.0.1:(\d+)\n")[1]
    with contextlib.ExitStack() as stack:

        def crowd(port):
            for count in range(300):
                connection = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
                stack.enter_context(connection).sendall(http2.GREETING * (count % 2))

        crowd(control)
        worker = start_worker(conclave, control, prefix=token)
        server = Server(program)
        crowd(control)
        crowd(server.grpc_port)
        call = GrpcClient(server).call
        assert call("conclave.v1.Inference/GetCluster", {}, metadata=[*KEY.items()]).serving
        assert server.request("/v1/models", headers=KEY)[0] == 200
        assert program.process.num_fds() < 128
        assert "was lost" not in program.log()
    worker.kill()
    wait_until(lambda: server.request("/health")[0] == 503)
    start_worker(conclave, control, prefix=token)
    wait_until(lambda: server.request("/health")[0] == 200)
