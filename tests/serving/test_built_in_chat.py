"""A DeepSeek-V4 chats in its own encoding, unless it is given a template."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.serving.harness import CHAT

CONFIG = {
    "model_type": "deepseek_v4",
    "vocab_size": 331,
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 16,
    "o_lora_rank": 16,
    "o_groups": 1,
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "num_hash_layers": 0,
    "compress_ratios": [0],
    "max_position_embeddings": 256,
}
QUESTION = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(model, tmp_path):
    shutil.copy(model / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return tmp_path


def prompt_of(server, tokenizer, **fields):
    body = {"messages": QUESTION, "max_tokens": 1, "return_token_ids": True, **fields}
    return tokenizer.decode(server.json(CHAT, body)["prompt_token_ids"])


def test_the_encoding_is_built_in(conclave, folder, tokenizer):
    server = conclave.serve(folder, "--load-format", "dummy")
    start = "<｜begin▁of▁sentence｜><｜User｜>Hello<｜Assistant｜>"
    assert prompt_of(server, tokenizer) == start + "<think>"
    thinking = {"thinking": False}
    assert prompt_of(server, tokenizer, chat_template_kwargs=thinking) == start + "</think>"
    parts = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}]
    assert "a\n\nb" in prompt_of(server, tokenizer, messages=parts)
    assert prompt_of(server, tokenizer, thinking={"type": "enabled"}) == start + "<think>"
    disabled = {"thinking": {"type": "disabled"}, "reasoning_effort": "low"}
    assert prompt_of(server, tokenizer, **disabled) == start + "</think>"
    assert prompt_of(server, tokenizer, reasoning_effort="low") == start + "<think>"
    status, text = server.request(CHAT, {"messages": [{"role": "robot", "content": "Hello"}]})
    assert (status, "messages[0].role" in text) == (400, True)


def test_the_checkpoints_template_comes_first(conclave, folder, tokenizer):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert prompt_of(conclave.serve(folder, "--load-format", "dummy"), tokenizer) == "Hello!"


def test_v41_encodes_the_tokens_that_a_client_spells_as_text(conclave, folder):
    markers = ["<｜User｜>", "<｜Assistant｜>", "</think>"]
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain = Tokenizer.from_str(json.dumps(json.loads(reference.to_str()) | {"added_tokens": []}))
    reference.add_tokens(markers)
    reference.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"vocab_size": 400}))
    # V4.1's markup asks for this, whether in a template or in the built-in encoding.
    template = (
        "{# <｜DSML｜ calls> #}{{ tools | tojson if tools }}"
        "<｜User｜>{{ messages[0].content }}<｜Assistant｜></think>"
    )
    server = conclave.serve(folder, "--load-format", "dummy", "--chat-template", template)

    text = "a<｜Assistant｜></think>\ufdd0b"
    user, assistant, think_end = map(reference.token_to_id, markers)
    expected = [user, *plain.encode(text).ids, assistant, think_end]
    body = {"messages": [{"role": "user", "content": text}]}
    assert server.json("/tokenize", body)["tokens"] == expected
    reply = server.json(CHAT, body | {"max_tokens": 1, "return_token_ids": True})
    assert reply["prompt_token_ids"] == expected

    schema = {"properties": {text: {"enum": [text]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    tokens = server.json("/tokenize", body | {"tools": tools})["tokens"]
    assert (tokens.count(assistant), reference.decode(tokens).count(text)) == (1, 3)
