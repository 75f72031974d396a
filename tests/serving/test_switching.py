"""Command lines and config files that were written for vLLM and SGLang."""

import json
import os
import re
import shlex
from pathlib import Path

import pytest
import yaml

from tests.serving.harness import ANY_PORTS, CHAT, QUESTION, Launcher, Server

ROOT = Path(__file__).resolve().parents[2]
FLAG = r"(?<![\w*-])--?[A-Za-z*][\w*-]*"


def documented(section):
    """The cells of each row in a section's table."""
    text = (ROOT / "docs/switching.md").read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [line[1:-1].split("|") for line in text.splitlines() if line.startswith("| `")]


def flags_under(section):
    return [flag for row in documented(section) for flag in re.findall(FLAG, row[0])]


def examples(flags):
    """Every switch takes this value too."""
    return [flag.replace("*", "x") + "=yes" for flag in flags]


@pytest.fixture
def notices(conclave):
    """What is logged before a model that does not exist is looked for."""

    def run(*arguments, binary=conclave.binary):
        result = Launcher(binary, None).run(*arguments, "--log-format", "json")
        entries = map(json.loads, result.stderr.splitlines())
        *lines, error = (entry["message"] for entry in entries if entry["level"] != "info")
        assert (result.returncode, "/nowhere" in error) == (1, True), result.stderr
        return lines

    return run


@pytest.mark.parametrize(
    ("section", "table"),
    [("Translated", "kRenamed"), ("Refused", "kRefused"), ("Ignored", "kIgnored")],
)
def test_the_page_lists_every_flag_of_the_tables(section, table):
    source = (ROOT / "cli/switching/peer_flags.cc").read_text()
    rows = source.split(f" {table}[] = ")[1].split("\n};")[0]
    names = " ".join(re.findall(r'\n    \{((?:"[^"]*"\s*)+),', rows))
    assert sorted(re.findall(FLAG, names)) == sorted(flags_under(section))


@pytest.mark.parametrize("command", ["serve", "coordinator", "worker", "check", "chat", "bench"])
def test_every_flag_in_the_help_is_documented(conclave, command):
    usage = conclave.run(command, "--help").stdout
    flags = set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", usage, re.MULTILINE))
    assert flags - set(re.findall(FLAG, (ROOT / "docs/flags.md").read_text())) == {"--help"}


def test_each_ignored_flag_gets_one_line(notices):
    flags = examples(flags_under("Ignored"))
    lines = notices("serve", "/nowhere", *flags)
    assert sorted(line.split(" has no effect: ")[0] + "=yes" for line in lines) == sorted(flags)


def test_each_refused_flag_is_named(conclave):
    flags = examples(flags_under("Refused"))
    result = conclave.run("serve", "/nowhere", *flags)
    assert result.returncode == 2
    named = re.findall(r"^(\S+) is not supported: ", result.stderr, re.MULTILINE)
    assert sorted(f"{flag}=yes" for flag in named) == sorted(flags)


def test_a_refused_flag_that_asks_for_nothing_is_accepted(notices):
    flags = ["--enable-lora", "--no-enable-lora", "--headless=false"]
    for names, _, values in documented("Refused"):
        flags += [
            f"{re.search(FLAG, names)[0]}={value}" for value in re.findall("`(.*?)`", values)[-1:]
        ]
    assert len(notices("serve", "/nowhere", *flags)) == len(flags) - 1


@pytest.mark.parametrize(("flags", "ranks", "group"), documented("Ranks"))
def test_parallel_sizes_give_the_documented_ranks(conclave, model, flags, ranks, group):
    words = flags.strip(" `").split()
    words = [model if word == "MODEL" else word for word in words]
    result = conclave.run("check", *([] if model in words else [model]), *words, "--json")
    share = json.loads(result.stdout)["rank"]
    assert (share["data_parallel_size"], share["expert_parallel_size"]) == (int(ranks), int(group))
    assert f"give {int(ranks)} expert-parallel ranks" in result.stderr


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ("--tp 4 --max-running-requests 10", "--max-num-seqs 3"),
        ("--tp 4 --dp 2 --enable-dp-attention --chunked-prefill-size 64", "batched-tokens 32"),
        (
            "--speculative-algo EAGLE --speculative-num-steps 2 --speculative-num-draft-tokens 4",
            '{"method": "mtp", "num_speculative_tokens": 2}',
        ),
        (
            "--speculative-algorithm NGRAM --speculative-num-draft-tokens 16",
            '{"method": "ngram", "num_speculative_tokens": 8}',
        ),
        ("-sc.method mtp -sc.draft_tensor_parallel_size 1", "draft_tensor_parallel_size has no"),
        ("--structured-outputs-config.backend xgrammar", "backend has no effect"),
        ("--tokenizer /nowhere/ -cc.cudagraph_capture_sizes+ 1,2", "-cc has no effect"),
        ("--block-size 1", "--block-size has no effect"),
    ],
)
def test_a_translation_that_is_not_plain_is_logged(notices, flags, notice):
    assert notice in notices("serve", "/nowhere", *flags.split())[-1]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("serve m --tensor-paralel-size 2", "the nearest is --tensor-parallel-size\n"),
        ("serve m --gpu_memory 0.5", "the nearest is --gpu-memory-utilization\n"),
        ("serve m --no-enable-prefix-cache", "the nearest is --no-enable-prefix-caching\n"),
        ("serve m --apikey=secret", "unknown flag --apikey; the nearest is --api-key\n"),
        ("serve m '--api-key secret'", "two arguments"),
        ("status --tp 2", "unknown flag --tp"),
        ("stauts", "the nearest command is status"),
        ("python3 -m http.server", "not Python"),
        ("serve m n", 'unexpected argument "n"'),
        ("serve m --tp", "--tp needs a value"),
        ("serve m --seed --api-key=secret", "--seed needs a value"),
        ("serve --model m --enforce-eager secret", "the model is given twice"),
        ("serve m -dp 4 -dpl 2", "must equal --data-parallel-size"),
        ("serve m --tp 0", "from 1 to 1024"),
        ("serve m --tp 1024 --pp 1024 -pcp 1024 --dp 1024", "more than 1024 ranks"),
        ("serve m --tp 4 --dp 3 --enable-dp-attention", "must divide"),
        ("serve m --enforce-eager=perhaps", "true or false"),
        ("serve m --host.a b", "--host has no keys"),
        ("serve m --tokenizer n", "--tokenizer"),
        ("serve m --tokenizer-mode mistral", "--tokenizer-mode is not supported"),
        ("serve m --rope-scaling.factor 2", "--rope-scaling is not supported"),
        ("serve m --speculative-algorithm EAGLE3", "EAGLE3 is not supported"),
        ("""serve m -sc '{"method": "mtp"}' --spec-tokens 9""", "from 1 to 8, not 9"),
        ("serve m -sc.method mtp -sc.method.a 1", "cannot be set"),
        ("serve m --structured-outputs-config.enable_in_reasoning True", "not supported"),
        ("serve m --allowed-origins '*'", "JSON list"),
        ("serve m --ssl-keyfile k", "--ssl-certfile"),
        ("serve m --ssl-certfile c --ssl-cert-reqs 2", "--ssl-ca-certs"),
        ("serve m --config /nowhere.yaml", "/nowhere.yaml"),
        ("bench --dataset-name sharegpt", "or those of --conversations"),
        ("bench --request-rate nan", "--request-rate"),
        ("bench --metric-percentiles 50,101", "0 to 100"),
        ("bench --goodput itl:5", "ttft:MS"),
        ("bench --header a", "KEY=VALUE"),
    ],
)
def test_wrong_usage_is_explained(conclave, arguments, words):
    result = conclave.run(*shlex.split(arguments))
    assert result.returncode == 2
    assert words in result.stderr
    assert "secret" not in result.stderr


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("conclave", "/nowhere"),
        ("conclave", "--trust-remote-code --model /nowhere"),
        ("conclave", "vllm serve /nowhere"),
        ("conclave", "python -u -m vllm.entrypoints.openai.api_server --model /nowhere"),
        ("conclave", "sglang serve --model-path /nowhere"),
        ("vllm", "serve /nowhere -dpl 3"),
        ("python3", "-m sglang.launch_server --model /nowhere"),
    ],
)
def test_the_peers_ways_to_start_mean_serve(conclave, notices, tmp_path, program, arguments):
    (tmp_path / program).symlink_to(conclave.binary)
    lines = notices(
        *arguments.split(), "--tp", 2, "--data-parallel-size", 3, binary=tmp_path / program
    )
    assert ("in groups of 2" if "sglang" in arguments else "in one group") in lines[-1]


def test_vllms_grpc_module_means_its_flag(notices):
    (line,) = notices("python3", "-m", "vllm.entrypoints.grpc_server", "--model", "/nowhere")
    assert line.startswith("--grpc puts gRPC on --port")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\nmax_modl_len: 2", "line 2: unknown flag --max-modl-len; the nearest is --max-m"),
        ("# old line ends\rprot: 1\r", "line 2: unknown flag --prot"),
        ("port: [1", "line 1"),
        ("- port", "one YAML mapping"),
        ("port: 1\n---\nport: 2", "one YAML mapping"),
        ("api-key:", "line 1: --api-key needs a value"),
        ("enforce-eager: 2", "true or false"),
        ("enable-lora: yes", "--enable-lora is not supported"),
        ("config: other.yaml", "cannot name another"),
        ("compilation-config: &loop [*loop]", "too deeply nested"),
    ],
)
def test_a_wrong_config_file_is_explained(conclave, tmp_path, text, words):
    (tmp_path / "config.yaml").write_text(text)
    result = conclave.run("serve", "m", "--config", tmp_path / "config.yaml")
    assert result.returncode == 2
    assert words in result.stderr


def test_a_config_file_serves_and_the_command_line_wins(conclave, model, tokenizer, tmp_path):
    variables = {"a": [1, 0.5, True, None, "no", "1"], "b": "é"}
    config = {
        "model": str(model),
        "tensor_parallel_size": 4,
        "served-model-name": ["from", "file"],
        "api-key": "old",
        "context-length": 99,
        "revision": None,
        "enable-lora": False,
        "enable-prefix-caching": False,
        "allowed-origins": ["https://a.example"],
        "chat-template": "{{ a | tojson }}\n{{ b }}{{ messages[0].content }}",
        "default-chat-template-kwargs": variables,
    }
    file = tmp_path / "config.yaml"
    file.write_text(yaml.safe_dump(config), encoding="utf-8-sig", newline="\r\n")
    flags = ("-tp", 2, "--served-model-name", "m", "n", "--api-key", "one", "[t,wo]")
    flags += ("--default-chat-template-kwargs.b", "False", "--device", "cpu", *ANY_PORTS)
    server = Server(conclave.start(*flags, "--config", file, prefix=("env", "VLLM_API_KEY=env")))

    def ask(key, path, body=None):
        status, text = server.request(path, body, {"Authorization": f"Bearer {key}"})
        return json.loads(text) if status == 200 else status

    assert (ask("old", "/v1/models"), ask("env", "/v1/models")) == (401, 401)
    listed = [(each["id"], each["max_model_len"]) for each in ask("one", "/v1/models")["data"]]
    assert listed == [("m", 99), ("n", 99)]
    assert len(ask("[t,wo]", "/cluster")["ranks"]) == 2
    question = {"messages": QUESTION, "max_tokens": 1, "return_token_ids": True}
    for _ in range(3):
        reply = ask("one", CHAT, question)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    prompt = json.dumps(variables["a"]) + "\nFalse" + QUESTION[0]["content"]
    assert tokenizer.decode(reply["prompt_token_ids"]) == prompt


def test_sglangs_command_line_serves_with_vllms_key(conclave, model):
    flags = "python3 -m sglang.launch_server --tp 2 --dp 2 --enable-dp-attention --page-size 1"
    flags += " --max-total-tokens 4096 --speculative-algorithm NGRAM --device cpu --threads 1"
    prefix = ("env", "VLLM_API_KEY=key", "CONCLAVE_HOST=127.0.0.2")
    server = Server(conclave.start(*flags.split(), "--model", model, *ANY_PORTS, prefix=prefix))
    assert server.host == "127.0.0.1"
    status = ("status", "--server", server.grpc_address)
    assert conclave.run(*status).returncode == 1
    table = conclave.run(*status, env={**os.environ, "VLLM_API_KEY": "key"}).stdout
    assert table.count("% of 4096 ") == 2


def test_the_images_variable_sets_the_host_and_grpc_takes_the_port(conclave, model):
    flags = (model, "--grpc", "--port", 0, "--device", "cpu")
    server = Server(conclave.start("serve", *flags, prefix=("env", "CONCLAVE_HOST=127.0.0.2")))
    assert re.fullmatch(r"127\.0\.0\.2:(?!50051)\d+", server.grpc_address)
