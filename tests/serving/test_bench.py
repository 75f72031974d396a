"""`conclave bench`, against a scripted server and against Conclave."""

import contextlib
import json
import math
import re
import signal
import socket
import threading

import numpy as np
import pytest

from tests.serving.harness import PATIENCE_SECONDS, wait_until
from tests.serving.scripted_server import (
    DONE,
    HANG_UP,
    ONE_TOKEN,
    ScriptedServer,
    chunk,
    event,
    usage,
)

SMALL = ("--random-input-len", 8, "--random-output-len", 4)


@pytest.fixture
def scripted():
    with contextlib.ExitStack() as stack:
        yield lambda *script, **options: stack.enter_context(
            contextlib.closing(ScriptedServer(*script, **options))
        )


@pytest.fixture
def bench(conclave):
    def run(server, count, *flags, status=0):
        where = ("--base-url", server.url, "--num-prompts", count)
        result = conclave.run("bench", *where, *SMALL, "--json", "--save-detailed", *flags)
        assert result.returncode == status, result.stderr
        return json.loads(result.stdout)

    return run


def prompts_sent_to(server):
    return [body["prompt"] for _, _, body in server.requests]


def test_the_figures_are_those_that_numpy_computes(bench, scripted):
    def script(index):
        pause = 0.001 * (index % 7)
        steps = [(pause, chunk(total=total)) for total in (1, 2, 4 + index % 3)]
        return [*sum(steps, ()), chunk("", 4 + index % 3, "length"), DONE]

    percents = ("--metric-percentiles", "0,25,99.9,100")
    report = bench(scripted(script), 23, *percents, "--request-rate", 500, "--goodput", "ttft:4")
    samples = {
        "ttft": report["ttfts"],
        "tpot": [np.mean(gaps) for gaps in report["itls"]],
        "itl": np.concatenate(report["itls"]),
        "e2el": report["latencies"],
        "client_queue_time": report["queue_times"],
    }
    for name, seconds in samples.items():
        ms = 1000 * np.array(seconds)
        expected = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std()}
        expected |= {f"p{percent}": np.percentile(ms, percent) for percent in (0, 25, 99.9, 100)}
        found = {figure: report[f"{figure}_{name}_ms"] for figure in expected}
        assert found == pytest.approx(expected)

    tokens = sum(4 + index % 3 for index in range(23))
    good = sum(time <= 0.004 for time in report["ttfts"])
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (230, tokens)
    rates = ("request_throughput", "output_throughput", "total_token_throughput", "request_goodput")
    totals = [report[rate] * report["duration"] for rate in rates]
    assert totals == pytest.approx([23, tokens, tokens + 230, good])


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content"])
@pytest.mark.parametrize("before", [None, 0])
def test_a_role_does_not_stop_the_clock(bench, scripted, field, before):
    steps = [chunk(total=before, role="assistant", content=""), 0.05, chunk(**{field: "x"})]
    server = scripted(lambda _: [*steps, chunk(finish="stop", content=None), DONE])
    report = bench(server, 1, "--backend", "openai-chat")
    # A sleep is never shorter than it was asked to be.
    assert report["ttfts"][0] >= 0.05
    assert (report["itls"], report["tpots"]) == ([[]], [None])
    ((path, _, body),) = server.requests
    assert (path, body["max_completion_tokens"]) == ("/v1/chat/completions", 4)
    assert body["messages"][0]["role"] == "user"


def test_tokens_that_come_together_share_the_wait(bench, scripted):
    steps = [chunk(total=2), 0.01, chunk(total=5), 0.02, chunk("", total=6, finish="length"), DONE]
    report = bench(scripted(lambda _: steps), 1)
    (gaps,) = report["itls"]
    assert gaps == [gaps[0]] * 3 + [gaps[3]]
    assert report["tpots"] == pytest.approx([sum(gaps) / 4])
    assert not any("events" in warning for warning in report["warnings"])


@pytest.mark.parametrize(
    ("ending", "tokens", "warning"),
    [
        ([chunk("", finish="length"), event({"choices": [], "usage": usage(7)})], 7, "between"),
        ([chunk("", total=7, finish="length")], 7, "between events"),
        ([chunk("", total=3, finish="stop")], 3, "shorter"),
        ([chunk("", finish="length")], 3, "no usage"),
    ],
)
def test_servers_that_count_only_at_the_end_or_never(bench, scripted, ending, tokens, warning):
    report = bench(scripted(lambda _: [chunk(), chunk(), chunk(), *ending, DONE]), 1)
    assert (report["output_lens"], len(report["itls"][0])) == ([tokens], 2)
    assert report["tpots"] == pytest.approx([sum(report["itls"][0]) / (tokens - 1)])
    assert warning in report["warnings"][0]


def test_any_framing_of_events_is_read(bench, scripted):
    stream = b": ping\n\nevent: message\n" + chunk(total=1).replace(b"data: ", b"data:")
    stream += chunk(total=2, finish="length").replace(b', "usage"', b',\ndata: "usage"')
    stream = stream.replace(b"\n", b"\r\n").rstrip()
    report = bench(scripted(lambda _: [bytes([byte]) for byte in stream]), 1)
    assert (report["output_lens"], len(report["itls"][0])) == ([2], 1)


FAILURES = [
    ([chunk(), event({"error": {"message": "a rank\x1b died"}}), DONE], r"a rank\x1b died"),
    ([chunk(), HANG_UP], "partial file"),
    ([chunk(), DONE], "no finish reason"),
    ([chunk(finish="abort"), DONE], "abort"),
    ([chunk("", finish="stop"), DONE], "no token"),
    ([chunk(), b"data: {\n\n", *ONE_TOKEN], "not a JSON object"),
    ([event({"choices": 1, "usage": {"completion_tokens": -1}}), DONE], "no finish reason"),
    ((200, {"choices": []}), "not a stream"),
    ((429, {"error": {"message": "too many"}}), "HTTP 429: too many"),
    ((502, "<html>"), 'HTTP 502: "<html>"'),
]


def test_failures_are_explained_and_left_out_of_the_figures(bench, scripted):
    replies = [reply for reply, _ in FAILURES] + [ONE_TOKEN]
    report = bench(scripted(replies.__getitem__), len(replies), "--max-concurrency", 1, status=1)
    for error, (_, words) in zip(report["errors"], FAILURES, strict=False):
        assert words in error
    assert (report["completed"], report["failed"]) == (1, len(FAILURES))
    assert report["failures"][0] == {"reason": report["errors"][2], "count": 2}
    assert report["total_output_tokens"] == 1
    assert report["mean_ttft_ms"] == pytest.approx(1000 * report["ttfts"][-1])


def test_concurrency_is_reached_and_never_passed(bench, scripted):
    meeting, room = threading.Barrier(5, timeout=PATIENCE_SECONDS), threading.Semaphore(5)

    def script(_):
        admitted = room.acquire(blocking=False)
        return [meeting.wait, room.release, *ONE_TOKEN] if admitted else (500, "too many")

    report = bench(scripted(script), 20, "--max-concurrency", 5)
    assert (report["completed"], report["max_concurrent_requests"]) == (20, 5)


def test_arrivals_are_poisson_and_do_not_wait_for_replies(bench, scripted):
    count, rate = 200, 2000
    meeting = threading.Barrier(count, timeout=PATIENCE_SECONDS)
    server = scripted(lambda _: [meeting.wait, *ONE_TOKEN])
    report = bench(server, count, "--request-rate", rate)
    assert min(report["queue_times"]) >= 0
    gaps = np.sort(np.diff(np.subtract(report["start_times"], report["queue_times"])))
    # Kolmogorov and Smirnov's test at 1%, of a schedule that the seed fixes.
    distance = np.abs(1 - np.exp(-rate * gaps) - np.linspace(0, 1, len(gaps))).max()
    assert distance < 1.63 / math.sqrt(len(gaps))


def test_a_seed_fixes_the_prompts_and_warm_ups_have_their_own(bench, scripted):
    def prompts(*flags):
        server = scripted(lambda _: ONE_TOKEN)
        report = bench(server, 4, "--max-concurrency", 1, "--random-prefix-len", 6, *flags)
        assert "/tokenize" in report["warnings"][-1]
        return prompts_sent_to(server)

    first, warmed = prompts(), prompts("--num-warmups", 2)
    assert warmed[2:] == first
    assert len({*warmed, *prompts("--seed", 1)}) == 10
    assert {len(prompt.split()) for prompt in first} == {14}
    assert len({tuple(prompt.split()[:6]) for prompt in first}) == 1


def test_vllms_command_line_shapes_the_request_and_saves_the_result(conclave, scripted, tmp_path):
    server = scripted(lambda _: ONE_TOKEN, unready=2)
    flags = f"vllm bench serve --base-url {server.url}/v1/ --dataset-name random --num-prompts 1"
    flags += " --endpoint /completions"
    flags += " --input-len 5 --output-len 6 --temperature 0.5 --tokenizer t --api-key k"
    flags += ' --extra-body {"top_p":0.5,"stream_options":null} --header X-A=[b,c] X-D=e=f'
    flags += " --ready-check-timeout-sec 60 --metadata tp=2 errors=e --save-detailed"
    result = conclave.run(*flags.split(), "--save-result", "--result-dir", tmp_path / "new")
    assert result.returncode == 0, result.stderr
    ((path, headers, body),) = server.requests
    assert (path, len(body.pop("prompt").split())) == ("/v1/completions", 5)
    sampling = {"max_tokens": 6, "temperature": 0.5, "top_p": 0.5, "ignore_eos": True}
    assert body == {"model": "first", "stream": True, **sampling}
    assert [headers[key] for key in ("Authorization", "X-A", "X-D")] == ["Bearer k", "[b,c]", "e=f"]

    (saved,) = (json.loads(file.read_text()) for file in (tmp_path / "new").iterdir())
    assert (saved["tp"], saved["errors"]) == ("2", [""])
    assert re.search(rf"Time to first token +{saved['mean_ttft_ms']:.2f} ", result.stdout)
    assert "100% of 1 requests" in result.stderr


def test_an_interrupt_reports_what_has_finished(conclave, scripted):
    never = threading.Event()
    server = scripted(lambda index: [never.wait] if index else ONE_TOKEN)
    try:
        program = conclave.start("bench", "--base-url", server.url, "--max-concurrency", 1)
        wait_until(lambda: len(server.requests) == 2)
        program.process.send_signal(signal.SIGINT)
        assert program.exit_status() == 1
    finally:
        never.set()
    assert re.search(r"Successful requests +1\n", program.log())
    assert "1 failed: the benchmark was interrupted" in program.log()


def test_a_silent_server_times_out(bench, scripted):
    never = threading.Event()
    try:
        report = bench(scripted(lambda _: [never.wait]), 1, "--request-timeout-sec", 2, status=1)
    finally:
        never.set()
    assert "Timeout" in report["errors"][0]


def test_what_would_fail_every_request_is_one_error(conclave, server, tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        for flags, words in [
            (("--port", unanswered.getsockname()[1]), "Connection refused"),
            (("--port", server.port, "--model", "other"), "HTTP 404"),
            (("--port", server.port, "--result-filename", tmp_path), "cannot write"),
        ]:
            result = conclave.run("bench", *flags)
            assert (result.returncode, result.stdout) == (1, "")
            assert words in result.stderr


def test_conclave_is_sent_prompts_of_the_stated_length(bench, server):
    before = server.metric("generation_tokens_total")
    flags = ("--random-input-len", 100, "--random-output-len", 9, "--max-concurrency", 4)
    report = bench(server, 8, *flags)
    assert (report["input_lens"], report["output_lens"]) == ([100] * 8, [9] * 8)
    assert (report["model_id"], report["warnings"]) == ("tiny", [])
    # One more for the request that tries the server.
    wait_until(lambda: server.metric("generation_tokens_total") == before + 8 * 9 + 1)
    assert "--seed" in bench(server, 8, *flags)["warnings"][0]


def test_conclave_is_measured_through_chat_with_varied_lengths(bench, server):
    flags = ("--endpoint", "/v1/chat/completions", "--random-range-ratio", 0.5, "--seed", 7)
    report = bench(server, 100, *flags)
    assert set(report["output_lens"]) == {2, 3, 4, 5, 6}
    assert max(report["input_lens"]) - min(report["input_lens"]) == 8


def turns(name, count):
    pair = [("user", f"{name} " * 60), ("assistant", "Yes.")]
    return [{"role": role, "content": text} for role, text in pair * count]


def as_sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return {"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in messages]}


@pytest.mark.parametrize(
    "save",
    [
        lambda chats: "".join(json.dumps({"messages": chat}) + "\n" for chat in chats),
        lambda chats: "\ufeff" + "\r\n\r\n".join(map(json.dumps, chats)),
        lambda chats: json.dumps(list(map(as_sharegpt, chats)), indent=2),
    ],
    ids=["lines", "windows", "sharegpt"],
)
def test_conversations_take_turns(conclave, scripted, tmp_path, save):
    first, second = turns("a", 2), turns("b", 3)
    (tmp_path / "chats").write_bytes(save([first, second]).encode())
    server = scripted(lambda _: [chunk(total=1, finish="length", content="x"), DONE])
    flags = ("--conversations", tmp_path / "chats", "--max-concurrency", 1)
    assert conclave.run("bench", "--base-url", server.url, *flags).returncode == 0
    sent = [body["messages"] for _, _, body in server.requests]
    assert sent == [first[:1], second[:1], first[:3], second[:3], second[:5]]


def test_the_hit_rate_is_the_one_that_the_server_counts(conclave, model, tmp_path):
    (tmp_path / "chats").write_text(json.dumps([turns("a", 3), turns("b", 3)]))
    server = conclave.serve(model)
    flags = ("--conversations", tmp_path / "chats", "--random-output-len", 2, "--json")
    report = json.loads(conclave.run("bench", "--base-url", server.url, *flags).stdout)
    assert report["completed"] == 6
    hits = server.metric("prefix_cache_hits_total")
    assert report["cache_hit_percent"] == pytest.approx(100 * hits / report["total_input_tokens"])
    assert report["reused_percent"] > 85


def test_a_faulty_conversation_is_named_by_its_line(conclave, scripted, tmp_path):
    (tmp_path / "chats").write_text(f'{json.dumps(turns("a", 1))}\n[{{"content": "Hi"}}]\n')
    where = ("--base-url", scripted(lambda _: ONE_TOKEN).url)
    result = conclave.run("bench", *where, "--conversations", tmp_path / "chats")
    assert result.returncode != 0
    assert "line 2: messages[0] has no role" in result.stderr
