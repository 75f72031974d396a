"""Other people's clients run tool loops with the default model. The first run downloads it."""

import asyncio
import contextlib
import json
import subprocess

import pytest

from bench.real_model import DEFAULT_MODEL
from tests.serving.harness import ANY_PORTS, Server
from tests.serving.namespaces import namespaced_cluster
from tests.serving.openai_client import openai_client

pytestmark = pytest.mark.full

DOWNLOAD_SECONDS = 1800
CODEX_SECONDS = 600
SYSTEM = "You are a helpful assistant."
QUESTIONS = ["What is the weather in Oslo?", "And what is the weather in Lima?"]
CELSIUS = {"Oslo": 17, "Lima": 23}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
CODEX_CONFIG = """
model = "{model}"
model_provider = "conclave"
model_instructions_file = "instructions.md"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
agents.enabled = false
features.goals = false

[model_providers.conclave]
name = "Conclave"
base_url = "{url}/v1"
wire_api = "responses"
stream_max_retries = 0
"""


def start(launcher, prefix=()):
    flags = (
        "--device",
        "cpu",
        "--override-generation-config",
        '{"temperature": 0, "max_new_tokens": 200}',
    )
    return launcher.start("serve", DEFAULT_MODEL, *ANY_PORTS, *flags, prefix=prefix)


@pytest.fixture(scope="module")
def server(new_launcher):
    with new_launcher() as launcher:
        yield Server(start(launcher), patience=DOWNLOAD_SECONDS)


def through_chat(server, get_weather):
    chat = openai_client(server).chat.completions
    tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
    messages = [{"role": "system", "content": SYSTEM}]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        while True:
            reply = chat.create(model=DEFAULT_MODEL, messages=messages, tools=tools)
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                break
            for call in message.tool_calls:
                result = get_weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        yield message.content


def through_responses(server, get_weather):
    responses = openai_client(server).responses
    request = {"model": DEFAULT_MODEL, "instructions": SYSTEM, "store": False}
    tools = [{"type": "function", "parameters": SCHEMA, **TOOL}]
    items = []
    for question in QUESTIONS:
        items.append({"role": "user", "content": question})
        while True:
            with responses.stream(**request, input=items, tools=tools) as stream:
                response = stream.get_final_response()
            items += response.output
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                break
            for call in calls:
                result = get_weather(**json.loads(call.arguments))
                items.append(
                    {"type": "function_call_output", "call_id": call.call_id, "output": result}
                )
        yield response.output_text


def through_anthropic(server, get_weather):
    import anthropic

    client = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)
    request = {"model": DEFAULT_MODEL, "system": SYSTEM, "max_tokens": 200}
    tools = [TOOL | {"input_schema": SCHEMA}]
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        while True:
            with client.messages.stream(**request, messages=messages, tools=tools) as stream:
                message = stream.get_final_message()
            messages.append({"role": "assistant", "content": message.content})
            if message.stop_reason != "tool_use":
                break
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": get_weather(**use.input)}
                for use in message.content
                if use.type == "tool_use"
            ]
            messages.append({"role": "user", "content": results})
        yield message.content[0].text


def through_agents_sdk(server, get_weather):
    import agents
    import openai

    agents.set_tracing_disabled(True)

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
            model = agents.OpenAIResponsesModel(DEFAULT_MODEL, client)
            tools = [agents.function_tool(get_weather)]
            agent = agents.Agent(name="guide", instructions=SYSTEM, model=model, tools=tools)
            items, answers = [], []
            for question in QUESTIONS:
                run = await agents.Runner.run(
                    agent, [*items, {"role": "user", "content": question}]
                )
                items = run.to_input_list()
                answers.append(run.final_output)
            return answers

    return asyncio.run(converse())


def through_langchain(server, get_weather):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=DEFAULT_MODEL, base_url=f"{server.url}/v1", api_key="unused")
    agent = create_agent(model, [get_weather], system_prompt=SYSTEM)
    messages = []
    for question in QUESTIONS:
        messages = agent.invoke({"messages": [*messages, ("user", question)]})["messages"]
        yield messages[-1].content


@pytest.mark.parametrize(
    "converse",
    [through_chat, through_responses, through_anthropic, through_agents_sdk, through_langchain],
)
def test_a_client_runs_a_tool_loop(server, converse, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    asked = []

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        asked.append(city)
        assert len(asked) < 10, "the model calls without end"
        return json.dumps({"sky": "sunny", "celsius": CELSIUS[city]})

    answers = list(converse(server, get_weather))
    assert asked == list(CELSIUS)
    for answer, celsius in zip(answers, CELSIUS.values(), strict=True):
        assert str(celsius) in answer


@pytest.mark.usefixtures("server")  # which has downloaded the model
def test_codex_completes_a_turn(conclave, tmp_path, monkeypatch):
    from codex_cli_bin import bundled_codex_path

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(namespaced_cluster(conclave, worker_hosts=0)).hub
        server = Server(start(conclave, host.prefix), host.dial)
        home = tmp_path / "codex"
        home.mkdir()
        (home / "config.toml").write_text(CODEX_CONFIG.format(model=DEFAULT_MODEL, url=server.url))
        # Its own take minutes to prefill on a small CPU.
        (home / "instructions.md").write_text("Answer in one sentence.")
        question = "Run the command `echo Paris` with exec_command."
        result = subprocess.run(
            [
                *host.prefix,
                bundled_codex_path(),
                "exec",
                "--json",
                "--skip-git-repo-check",
                question,
            ],
            env={"CODEX_HOME": home, "HOME": home, "PATH": "/usr/bin:/bin"},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=CODEX_SECONDS,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        *_, said, last = map(json.loads, result.stdout.splitlines())
        # So small a model seldom gets Codex's calls right, and its attempt is then the answer.
        assert said["item"]["type"] == "agent_message"
        assert "Paris" in said["item"]["text"]
        assert last["type"] == "turn.completed"
        assert last["usage"]["output_tokens"] == server.metric("generation_tokens_total")
