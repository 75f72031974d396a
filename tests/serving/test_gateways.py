"""What a gateway uses: KV events, the /render routes and traceparent."""

import json

import msgpack
import pytest
import zmq

from tests.serving.harness import (
    CHAT,
    COMPLETIONS,
    PATIENCE_SECONDS,
    QUESTION,
    completion,
    random_tokens,
    wait_until,
)

BLOCK = 16
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture
def new_socket():
    context = zmq.Context()
    context.rcvtimeo = 1000 * PATIENCE_SECONDS
    yield context.socket
    context.destroy(linger=0)


@pytest.fixture
def publisher(conclave, model, tmp_path):
    config = {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv@pod@tiny"}
    config |= {
        "endpoint": f"ipc://{tmp_path}/events",
        "replay_endpoint": f"ipc://{tmp_path}/replay",
    }
    sizes = ("--kv-cache-tokens", 256, "--block-size", BLOCK, "--kv-offloading-size", 0.01)
    return conclave.serve(model, *sizes, "--kv-events-config", json.dumps(config))


def replay(asker):
    """Every batch so far, as its frames."""
    asker.send_multipart([b"", bytes(8)])
    batches = []
    while (frames := asker.recv_multipart()[1:])[1] != b"\xff" * 8:
        batches.append(frames)
    return batches


def prefixes_on_device(batches):
    """As a gateway's index would have them."""
    prefixes, held = {None: ()}, set()
    for number, (topic, sequence, payload) in enumerate(batches):
        _, events, rank = msgpack.unpackb(payload)
        assert (topic, int.from_bytes(sequence), rank) == (b"kv@pod@tiny", number, 0)
        for event in events:
            if event["type"] == "AllBlocksCleared":
                held.clear()
            elif event["medium"] == "GPU" and event["type"] == "BlockRemoved":
                held -= set(event["block_hashes"])
            elif event["medium"] == "GPU":
                start = prefixes[event["parent_block_hash"]]
                for count, block in enumerate(event["block_hashes"], 1):
                    prefixes[block] = (*start, *event["token_ids"][: count * event["block_size"]])
                    held.add(block)
    return {prefixes[block] for block in held}


def test_the_events_tell_what_is_cached(publisher, new_socket, tmp_path):
    asker = new_socket(zmq.DEALER)
    asker.connect(f"ipc://{tmp_path}/replay")
    prompts = [random_tokens(10 * BLOCK + 1, seed) for seed in range(3)]
    # The last of these comes back from the host.
    for prompt in [*prompts, prompts[0]]:
        publisher.complete(prompt, max_tokens=1)
        whole = tuple(prompt[:-1])
        wait_until(lambda whole=whole: whole in prefixes_on_device(replay(asker)))
    held = prefixes_on_device(replay(asker))
    assert not any(prefix[:BLOCK] == tuple(prompts[1][:BLOCK]) for prefix in held)

    told = max(len(prefix) for prefix in held if prefix == tuple(prompts[2][: len(prefix)]))
    hits = publisher.metric("prefix_cache_hits_total")
    publisher.complete(prompts[2], max_tokens=1)
    assert 0 < told == publisher.metric("prefix_cache_hits_total") - hits < 10 * BLOCK


def test_a_subscriber_gets_what_is_replayed(publisher, new_socket, tmp_path):
    subscriber, asker = new_socket(zmq.SUB), new_socket(zmq.DEALER)
    subscriber.subscribe("kv@")
    subscriber.connect(f"ipc://{tmp_path}/events")
    asker.connect(f"ipc://{tmp_path}/replay")
    seeds = iter(range(10_000))
    # A subscription takes hold some time after it is made.
    while not subscriber.poll(20):
        publisher.complete(random_tokens(40, next(seeds)), max_tokens=1)
    assert subscriber.recv_multipart() in replay(asker)


def test_events_are_offered_only_where_the_api_is(conclave, model):
    config = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}
    server = conclave.serve(model, "--kv-events-config", json.dumps(config))
    plain = conclave.serve(model)

    def addresses(server):
        sockets = server.program.process.net_connections()
        return [each.laddr.ip for each in sockets if each.status == "LISTEN"]

    assert sorted(addresses(server)) == sorted([*addresses(plain), "127.0.0.1"])


def test_render_gives_the_tokens_that_would_be_run(thinker):
    chat = {"messages": QUESTION, "max_tokens": 1, "return_token_ids": True, "cache_salt": "s"}
    rendered = thinker.json(f"{CHAT}/render", chat)
    assert rendered["token_ids"] == thinker.json(CHAT, chat)["prompt_token_ids"]
    assert rendered["cache_salt"] == "s"
    generated = thinker.metric("generation_tokens_total")
    prompts = thinker.json(f"{COMPLETIONS}/render", completion(["Hello", "Paris"]))
    assert thinker.metric("generation_tokens_total") == generated
    expected = [
        thinker.json("/tokenize", {"prompt": each})["tokens"] for each in ("Hello", "Paris")
    ]
    assert [each["token_ids"] for each in prompts] == expected


def test_a_trace_reaches_the_line_of_its_request(conclave, model):
    server = conclave.serve(model, "--enable-log-requests")
    malformed = [
        f"00-{'0' * 32}-00f067aa0ba902b7-01",
        f"00-{TRACE}-%s",
        f"ff-{TRACE}-{'1' * 16}-01",
    ]
    for name, header in enumerate([*malformed, f"00-{TRACE}-00f067aa0ba902b7-01"]):
        headers = {"traceparent": header, "X-Request-Id": f"r{name}"}
        assert server.request(COMPLETIONS, completion([5], max_tokens=1), headers)[0] == 200
    server.program.wait_for_log(f"r3\\S* of trace {TRACE}")
    assert all("r3" in line for line in server.program.log().splitlines() if "of trace" in line)
