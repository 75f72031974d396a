"""A trained mixture of experts through the CUDA back end: on a GPU, or else in the harness."""

import contextlib
import json
import shutil
import time

import pytest
from real_model import DEFAULT_MODEL, local_folder

from tests.gpu.harness import SLOW_LAYERS, start
from tests.serving.harness import CHAT, Launcher, Server

pytestmark = pytest.mark.full

# With a system message of its own, the template adds no long one.
CHAT_PROMPT = [
    {"role": "system", "content": "Be helpful."},
    {"role": "user", "content": "Why is the sky blue?"},
]
SECONDS = 15 * 60
MOST_TOKENS = 64
FEWEST_TOKENS = 4
# bfloat16 keeps 8 bits, so it rounds a logit from 16 to 32, as a likely token's is here, to this.
NEAR_TIE = 0.125


def stream_until(server, deadline):
    """Returns the prompt's tokens, and as many greedy ones as come before the deadline."""
    request = {"messages": CHAT_PROMPT, "temperature": 0, "max_tokens": MOST_TOKENS}
    events = []
    with server.send(CHAT, {**request, "stream": True, "return_token_ids": True}) as connection:
        socket = connection.sock
        with contextlib.suppress(TimeoutError):
            socket.settimeout(deadline - time.monotonic())
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    events.append(json.loads(line.removeprefix(b"data: ")))
                socket.settimeout(max(deadline - time.monotonic(), 1e-3))
    tokens = [token for event in events for token in event["choices"][0].get("token_ids") or []]
    return events[0]["prompt_token_ids"], tokens


def test_greedy_tokens_on_two_ranks_equal_those_of_transformers(
    emulated, build_folder, tmp_path, monkeypatch
):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = local_folder(DEFAULT_MODEL)
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_DEVICES", "2")
    monkeypatch.setenv("CONCLAVE_CUDA_HOST_MEMORY_MIB", "6144")
    binary = build_folder / "conclave" if shutil.which("nvidia-smi") else emulated
    flags = ("--device", "cuda", "--kv-cache-tokens", 256, "--max-num-batched-tokens", 64)
    patient = ("--distributed-timeout-seconds", SECONDS, "--client-timeout-seconds", SECONDS)
    deadline = time.monotonic() + SECONDS
    with contextlib.closing(Launcher(binary, tmp_path)) as conclave:
        program = start(conclave, model, *flags, *patient, *SLOW_LAYERS, ranks=2)
        server = Server(program, patience=SECONDS)
        prompt, output = stream_until(server, deadline)
        assert [(rank["device"], rank["state"]) for rank in server.ranks()] == [
            ("cuda", "ready")
        ] * 2
        assert server.json("/cluster")["epoch"] == 1

    tokenizer = AutoTokenizer.from_pretrained(model)
    text = tokenizer.apply_chat_template(CHAT_PROMPT, add_generation_prompt=True, tokenize=False)
    assert prompt == tokenizer.encode(text)
    assert len(output) >= FEWEST_TOKENS
    # If each token is the likeliest after those before it, the two greedy outputs are equal.
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[
            0
        ]
    gaps = (logits.max(-1).values - logits[range(len(output)), output]).tolist()
    print(
        f"{gaps.count(0)} of {len(gaps)} equal; largest gap {max(gaps)}: {tokenizer.decode(output)}"
    )
    assert max(gaps) < NEAR_TIE
