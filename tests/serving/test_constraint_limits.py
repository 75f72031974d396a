"""What a costly constraint may take, and from whom."""

import contextlib
import dataclasses
import itertools
import json
import shutil

import psutil
import pytest

from tests import tiny_models, tiny_recipes
from tests.serving.harness import COMPLETIONS, completion, has_ended, streamed_tokens, wait_until
from tests.serving.pressure import MIB, cap_memory

KIB = 1024
# A budget leaves the compile to XGrammar's parser.
OR_A_BUDGET = " | short\nshort[max_chars=3] ::= [a-z]+"
# For that parser, each of 2,000 rules leads into 27,000 optional characters.
SLOW_TO_COMPILE = "\n".join(
    [
        "root ::= " + " | ".join(f"r{index}" for index in range(2000)) + OR_A_BUDGET,
        *(f'r{index} ::= [^~] a "{index}"' for index in range(2000)),
        *(f"{outer} ::=" + f" {inner}" * 30 for outer, inner in ("ab", "bc", "cd")),
        "d ::= [^~]?",
    ]
)


def slow_to_convert(name):
    """Each pattern needs an automaton of over 8,000 states."""
    patterns = [{"pattern": f"^[ab]*a[ab]{{12}}{name}_{index}$"} for index in range(2000)]
    return {"json": {"anyOf": patterns}}


def asking(constraint):
    return completion("a", max_tokens=2, structured_outputs=constraint)


def padded_schema(size):
    return {"json": '{"type": "null"}'.ljust(size)}


def nested_schema(depth):
    return {"json": '{"default": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"}


def many_keys(count):
    return {"json": json.dumps({hex(key)[2:]: 0 for key in range(count)}, separators=(",", ":"))}


def many_cases(count):
    return {"json": json.dumps({"enum": [[index] for index in range(count)]})}


def many_states(count):
    return {"json": {"pattern": "^" + "ab" * (count // 2 - 1) + "c" * (1 + count % 2) + "$"}}


def counted_properties(count):
    """Its grammar grows with the square of the count."""
    properties = {f"p{index}": {"type": "null"} for index in range(count)}
    return {"json": {"properties": properties, "maxProperties": count // 2}}


def multiple_of(divisor):
    return {"json": {"type": "integer", "multipleOf": divisor}}


def undecided_rules(count, or_else=""):
    """Each rule's table lists every word, at 4 bytes each: 256 MiB are reached near 960 rules."""
    root = "root ::= " + " | ".join(f"r{index} rest" for index in range(count)) + or_else
    rules = (f'r{index} ::= [a-z] | "{index}" r{index} "!"' for index in range(count))
    return {"grammar": "\n".join([root, "rest ::= [a-z]*", *rules])}


def ambiguous(count):
    """Every word can be parsed in more ways with each rule."""
    names = [f"r{index}" for index in range(count)]
    rules = (f'{name} ::= [a-z] | a a "{name}"' for name in names)
    return {"grammar": "\n".join(['root ::= a "!"', f"a ::= a a | {' | '.join(names)}", *rules])}


# What makes a constraint of a size; sizes within the limit, above it and at ten times; its name.
LIMITS = [
    (padded_schema, (256 * KIB, 256 * KIB + 1, 2560 * KIB), "larger than 256"),
    (nested_schema, (128, 129, 1280), "128 levels"),
    (many_keys, (4096, 4097, 28_000), "4096 keys"),
    (many_cases, (2048, 2049, 20_480), "too many cases"),
    (many_states, (19_990, 20_010, 200_000), "20000 states|too many repeats"),
    (counted_properties, (300, 340, 1000), "4.00 MiB|100000 rules"),
    (multiple_of, (4999, 5001, 50_001), "multipleOf"),
]


@pytest.fixture(scope="module")
def server(new_launcher, model):
    with new_launcher() as launcher:
        server = launcher.serve(model, ranks=2)
        cap_memory(server, 512 * MIB)
        yield server


@pytest.fixture(scope="module")
def wordy_model(tmp_path_factory):
    """A grammar's tables grow with the vocabulary, and this one has a real model's size."""
    spellings = (itertools.product("abcdefghijklmnop", repeat=length) for length in (2, 3, 4))
    words = list(map("".join, itertools.chain(*spellings)))
    recipe = tiny_recipes.CASES["qwen3-moe"]
    sizes = {
        "vocab_size": tiny_models.TOKENIZER_SIZE + len(words),
        "max_position_embeddings": 1 << 17,
    }
    recipe = dataclasses.replace(recipe, settings=recipe.settings | sizes)
    folder = tiny_models.build_recipe(recipe, tmp_path_factory.mktemp("wordy"))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for word in words:
        vocabulary.setdefault(word, len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@contextlib.contextmanager
def bystander(server):
    """A stream that is open throughout, and must give what it would give alone."""
    fields = {"structured_outputs": {"regex": "[a-z ]+"}, "temperature": 1, "seed": 5}
    wanted = server.complete("b", max_tokens=40, **fields)["token_ids"]
    with contextlib.closing(server.stream("b", max_tokens=100_000, **fields)) as events:
        tokens = streamed_tokens([next(events)])
        yield
        assert server.metric("num_requests_running") >= 1
        while len(tokens) < len(wanted):
            tokens += streamed_tokens([next(events)])
    assert tokens[: len(wanted)] == wanted


@pytest.mark.parametrize(("make", "sizes", "name"), LIMITS, ids=[row[0].__name__ for row in LIMITS])
def test_a_limit_holds_and_is_named(server, make, sizes, name):
    with bystander(server):
        server.json(COMPLETIONS, asking(make(sizes[0])))
        for size in sizes[1:]:
            status, text = server.request(COMPLETIONS, asking(make(size)))
            assert status == 400
            assert any(words in text for words in name.split("|")), text


@pytest.mark.parametrize("or_else", ["", OR_A_BUDGET], ids=["tables", "parser"])
def test_a_compile_is_stopped_at_its_limit_on_memory(conclave, wordy_model, or_else):
    server = conclave.serve(wordy_model)
    cap_memory(server, 768 * MIB)
    with bystander(server):
        # The last is as far past it as 256 KiB of text can go.
        for count in (1000, 5000):
            status, text = server.request(COMPLETIONS, asking(undecided_rules(count, or_else)))
            assert (status, "compiles to over 256 MiB" in text) == (400, True), text
        server.json(COMPLETIONS, asking(undecided_rules(900, or_else)))


@pytest.mark.parametrize(
    ("constraint", "seconds"),
    [
        pytest.param(slow_to_convert("alone"), 5, id="conversion"),
        pytest.param(ambiguous(300), 2, id="mask"),
        pytest.param({"grammar": SLOW_TO_COMPILE}, 30, id="compile", marks=pytest.mark.full),
    ],
)
def test_work_is_stopped_at_its_limit_on_time(conclave, wordy_model, constraint, seconds):
    server = conclave.serve(wordy_model)
    cap_memory(server, 512 * MIB)
    with bystander(server):
        status, text = server.request(COMPLETIONS, asking(constraint))
    assert (status, f"took over {seconds} s" in text) == (400, True), text


@pytest.mark.parametrize("stage", ["convert", "compile"])
def test_a_queue_of_slow_constraints_holds_up_no_other(server, stage):
    known = asking({"regex": "known"})
    server.json(COMPLETIONS, known)
    with contextlib.ExitStack() as stack:
        for index in range(16):
            slow = {"grammar": SLOW_TO_COMPILE.replace("[a-z]", f'"{index}"')}
            request = asking(slow_to_convert(index) if stage == "convert" else slow)
            stack.enter_context(server.send(COMPLETIONS, request))
        wait_until(lambda: server.json("/load")["server_load"] == 16)
        if stage == "compile":
            wait_until(lambda: server.metric("num_requests_waiting") == 16)
        server.complete("c", max_tokens=2)
        server.json(COMPLETIONS, known)
        server.json(COMPLETIONS, asking({"json": {"const": f"new to {stage}"}}))
        assert server.json("/load")["server_load"] == 16
    server.wait_until_idle()


def launcher_of(binary):
    """It is no child of the server's, and is known by its program."""
    (launcher,) = (
        process
        for process in psutil.process_iter(["exe", "cmdline"])
        if process.info["cmdline"] == ["conclave", "convert-constraints"]
        and (process.info["exe"] or "").startswith(str(binary))
    )
    return launcher


def test_converters_need_no_file_and_outlive_neither_client_nor_server(conclave, model, tmp_path):
    conclave.binary = shutil.copy(conclave.binary, tmp_path / "conclave")
    server = conclave.serve(model)
    (tmp_path / "conclave").unlink()
    server.json(COMPLETIONS, asking({"regex": "first"}))
    wait_until(lambda: len(server.program.process.children()) == 1)
    launcher_of(conclave.binary).kill()
    server.json(COMPLETIONS, asking({"regex": "second"}))
    launcher = launcher_of(conclave.binary)

    with server.send(COMPLETIONS, asking(slow_to_convert("left"))):
        (child,) = wait_until(launcher.children)
    spent = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while not has_ended(child):
            spent = child.cpu_times().user
    assert spent < 2.5, "it went on towards its limit of 5 s"

    with server.send(COMPLETIONS, asking(slow_to_convert("orphan"))):
        (child,) = wait_until(launcher.children)
        server.program.kill()
        wait_until(lambda: has_ended(launcher) and has_ended(child))
