"""Each limit on the size of a request: at it, just past it and at ten times.

Those on connections, unread replies and other requests are in test_memory.py and test_limits.py.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

import grpc
import pytest

from tests.serving.grpc_client import GENERATE
from tests.serving.harness import (
    CHAT,
    COMPLETIONS,
    PATIENCE_SECONDS,
    QUESTION,
    in_parallel,
    wait_until,
)
from tests.serving.pressure import MIB, bystander, cap_memory, compact, field, held_bytes

CONTEXT = 1 << 15
BUDGET = 512 * MIB
ITEMS = 1 << 16
EXHAUSTED, INVALID = "RESOURCE_EXHAUSTED", "INVALID_ARGUMENT"
TOKENIZE = "conclave.v1.Inference/Tokenize"
VLLM = "vllm.grpc.engine.VllmEngine"


@dataclass
class Http:
    path: str
    body: object
    cookie: str = ""

    def outcome(self, server):
        """A stream is left as soon as it is known to have been admitted."""
        body = self.body if isinstance(self.body, bytes) else compact(self.body)
        with server.send(self.path, body, {"Cookie": self.cookie}) as connection:
            response = connection.getresponse()
            if response.status == 200:
                return "OK", ""
            return response.status, json.load(response)["error"]["message"]


@dataclass
class Grpc:
    method: str
    message: bytes
    cookie: str = ""
    compression: grpc.Compression | None = None

    def outcome(self, server):
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(server.grpc_address, options, self.compression) as channel:
            call = channel.unary_stream(f"/{self.method}")
            try:
                list(call(self.message, PATIENCE_SECONDS, [("cookie", self.cookie)]))
            except grpc.RpcError as error:
                return error.code().name, error.details()
            return "OK", ""


@dataclass
class Limit:
    value: float
    request: Callable[[int], Http | Grpc]
    refusal: int | str
    words: str  # of the refusal just past it
    # How near a request can come, where the limit counts more than what is varied.
    margin: int = 0
    # What a request at the limit is refused for instead, if it can be of no use.
    other_words: str = ""
    heavy: bool = False


def completing(**fields):
    return Http(COMPLETIONS, {"prompt": "a", "max_tokens": 1, **fields})


def padded(size):
    return Http(COMPLETIONS, compact({"prompt": "a", "max_tokens": 1}).ljust(size))


def nested(depth):
    return Http(COMPLETIONS, b'{"prompt":"a","x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}")


def with_keys(count):
    return completing(unknown=dict.fromkeys(range(count), 0))


def with_parts(items):
    return Http("/tokenize", {"messages": [{"role": "user", "content": ["a"] * (items - 1)}]})


def with_values(count):
    return Http(
        "/tokenize", {"messages": QUESTION, "chat_template_kwargs": {"x": [0] * (count - 2)}}
    )


def with_messages(count):
    return Http(CHAT, {"messages": [{"role": "user", "content": "a"}] * count})


def with_wide_prompts(size):
    """Each choice's settings take a few hundred bytes."""
    return completing(prompt=[[5] * (size // 2048 // 4)] * 16, n=128, stream=True)


def with_scores(size):
    """Each score is counted as 256 bytes."""
    return completing(prompt=[5] * (size // 256 // 21 // 8), n=8, prompt_logprobs=20, stream=True)


def grpc_padded(size, **options):
    return Grpc(TOKENIZE, field(1, b"a") + field(15, bytes(size - 8)), **options)


def grpc_gzipped(size):
    return grpc_padded(size, compression=grpc.Compression.Gzip)


def grpc_with_parts(items):
    return Grpc(TOKENIZE, field(2, field(1, field(1, b"user") + field(7, b"a") * (items - 1))))


def grpc_batch(count):
    one_token = field(4, b"\x08\x01")
    return Grpc(GENERATE, field(9, field(1, field(1, b"a")) * count) + one_token)


LIMITS = {
    "body": Limit(32 * MIB, padded, 413, "32 MiB", heavy=True),
    "header": Limit(64 << 10, lambda n: Http("/ping", b"", "a" * n), 431, "64 KiB", margin=200),
    "depth": Limit(128, nested, 400, "128 levels"),
    "keys": Limit(4096, with_keys, 400, "4096 keys"),
    "items": Limit(ITEMS, with_parts, 400, "65536 items"),
    "values": Limit(1 << 16, with_values, 400, "65536 JSON values"),
    "messages": Limit(CONTEXT // 2, with_messages, 400, "16385 messages", other_words="no room"),
    "n": Limit(128, lambda n: completing(n=n), 400, "1 to 128"),
    "choices": Limit(2048, lambda n: completing(prompt=["a"] * n), 400, "2048 choices"),
    "prompts": Limit(128 * MIB, with_wide_prompts, 400, "128 MiB", margin=MIB, heavy=True),
    "memory": Limit(BUDGET // 4 * 3, with_scores, 400, "--request-memory-mib", margin=2 * MIB),
    "context": Limit(
        CONTEXT, lambda n: completing(prompt=[5] * (n - 1), stream=True), 400, "no room", heavy=True
    ),
    "text": Limit(
        32 * CONTEXT, lambda n: completing(prompt="a" * n), 400, "bytes", other_words="no room"
    ),
    "stops": Limit(64, lambda n: completing(stop=["b" * 4096] * n, n=128), 400, "64 strings"),
    "stop": Limit(4096, lambda n: completing(stop="b" * n), 400, "4096 bytes"),
    "salt": Limit(1024, lambda n: completing(cache_salt="a" * n), 400, "1024 bytes"),
    "id": Limit(256, lambda n: completing(request_id="a" * n), 400, "256 bytes"),
    "logprobs": Limit(20, lambda n: completing(logprobs=n), 400, "0 to 20"),
    "prompt_logprobs": Limit(20, lambda n: completing(prompt_logprobs=n), 400, "0 to 20"),
    "temperature": Limit(1000, lambda n: completing(temperature=n), 400, "0 to 1000"),
    "repetition": Limit(1000, lambda n: completing(repetition_penalty=n), 400, "to 1000"),
    "presence": Limit(2, lambda n: completing(presence_penalty=n), 400, "-2 to 2"),
    "frequency": Limit(2, lambda n: completing(frequency_penalty=n), 400, "-2 to 2"),
    "tokenize": Limit(
        8 * MIB, lambda n: Http("/tokenize", {"prompt": ("a " * n)[:n]}), 400, "bytes", heavy=True
    ),
    "detokenize": Limit(
        1 << 20, lambda n: Http("/detokenize", {"tokens": [5] * n}), 400, "1048576", heavy=True
    ),
    "grpc-message": Limit(32 * MIB, grpc_padded, EXHAUSTED, "32 MiB", heavy=True),
    "grpc-inflated": Limit(32 * MIB, grpc_gzipped, EXHAUSTED, "32 MiB", heavy=True),
    "grpc-metadata": Limit(
        64 << 10, lambda n: Grpc(TOKENIZE, field(1, b"a"), "a" * n), EXHAUSTED, "", margin=1000
    ),
    "grpc-items": Limit(ITEMS, grpc_with_parts, INVALID, "65536 items"),
    "grpc-unknown-fields": Limit(
        ITEMS, lambda n: Grpc(TOKENIZE, field(1, b"a") + b"\x78\x00" * n), INVALID, "65536 items"
    ),
    "grpc-choices": Limit(2048, grpc_batch, INVALID, "2048 choices"),
    "vllm-items": Limit(
        ITEMS, lambda n: Grpc(f"{VLLM}/Abort", field(1, b"a") * n), INVALID, "65536 items"
    ),
}


@pytest.fixture(scope="module")
def capped(new_launcher, model):
    with new_launcher() as launcher:
        flags = ("--max-model-len", CONTEXT, "--request-memory-mib", BUDGET // MIB)
        server = launcher.serve(model, *flags)
        cap_memory(server, BUDGET)
        yield server


@pytest.mark.parametrize(
    "limit",
    [
        pytest.param(limit, id=name, marks=[pytest.mark.full] * limit.heavy)
        for name, limit in LIMITS.items()
    ],
)
def test_a_limit_is_where_it_is_said_to_be(capped, limit):
    sizes = (limit.value - limit.margin, limit.value + limit.margin + 1, 10 * limit.value)
    with bystander(capped):
        within, past, far_past = (limit.request(size).outcome(capped) for size in sizes)
    assert within[0] == (limit.refusal if limit.other_words else "OK"), within
    assert limit.other_words in within[1]
    assert (past[0], limit.words in past[1]) == (limit.refusal, True), past
    # It may be past the size of a body too.
    assert far_past[0] in (limit.refusal, 413), far_past
    wait_until(lambda: held_bytes(capped) == 0)


@pytest.mark.full
def test_a_flood_of_the_costliest_requests_stays_under_the_cap(capped):
    costliest = [
        Http(COMPLETIONS, b'{"prompt":[%s1]}' % (b"1," * 15 * MIB)),
        Grpc(GENERATE, field(2, field(1, b"\1" * 30 * MIB))),
        with_messages(CONTEXT // 2),
        completing(prompt="a" * 32 * CONTEXT),
    ]
    with bystander(capped):
        outcomes = in_parallel(lambda request: request.outcome(capped)[0], costliest * 10)
    assert set(outcomes) <= {400, 429, INVALID, EXHAUSTED}
    wait_until(lambda: held_bytes(capped) == 0)
