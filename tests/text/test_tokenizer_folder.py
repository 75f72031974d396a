"""A folder's tokens are those of AutoTokenizer, and a tokenizer that loses text is refused."""

import copy
import json

import pytest
from tokenizers import Tokenizer, decoders, processors
from tokenizers import normalizers as normal
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

from tests.text.test_tokenizer import FAMILIES, byte_level

TEXT = "a <s> b</s><unk> <x> <y><z> <new>  <plain> c"


@pytest.fixture(scope="module")
def document():
    """Its vocabulary has <unk>, <s> and </s>, but its only added token is <plain>."""
    made = byte_level(post_processor=processors.ByteLevel())
    plain = {"content": "<plain>", "special": False, "id": len(made["model"]["vocab"])}
    return made | {"added_tokens": [made["added_tokens"][0] | plain]}


def write(folder, document, config, **others):
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    for name, contents in {"tokenizer": document, "tokenizer_config": config, **others}.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return str(folder / "tokenizer.json")


def token(content, **options):
    return {"__type": "AddedToken", "content": content, **options}


DECLARATIONS = {
    "roles": ({"eos_token": "</s>", "bos_token": token("<s>", lstrip=True), "pad_token": None}, {}),
    "new ids": ({"pad_token": "<y>", "eos_token": "<z>", "audio_token": "<x>"}, {}),
    "a role makes it special": ({"pad_token": "<plain>"}, {}),
    "a list does not": ({"additional_special_tokens": ["<plain>", "<z>", "<s>", "<x>"]}, {}),
    "extras by role": ({"extra_special_tokens": {"image_token": "<x>"}, "eos_token": "<y>"}, {}),
    "extras in a list": ({"extra_special_tokens": ["<y>", "<x>"]}, {}),
    "roles in the file's order": (
        {"z_token": "<z>", "y_token": token("<y>"), "x_token": "<x>"},
        {},
    ),
    "extras in the file's order": ({"extra_special_tokens": {"z": "<z>", "x": "<x>"}}, {}),
    "model-specific": ({"model_specific_special_tokens": {"z_token": "<z>", "x_token": "<x>"}}, {}),
    "model-specific, superseded": (
        {"model_specific_special_tokens": {"z_token": "<z>"}, "x_token": "<x>"},
        {"special_tokens_map": {"y_token": "<y>"}},
    ),
    "two lists": ({"additional_special_tokens": ["<x>"], "extra_special_tokens": ["<z>"]}, {}),
    "a list in each file": (
        {"additional_special_tokens": ["<x>"]},
        {"special_tokens_map": {"additional_special_tokens": ["<z>"]}},
    ),
    "the map's extras are added": (
        {"additional_special_tokens": ["<z>"]},
        {"special_tokens_map": {"extra_special_tokens": ["<x>"]}},
    ),
    "the map": (
        {"eos_token": "<x>"},
        {
            "special_tokens_map": {
                "eos_token": {"content": "</s>", "rstrip": True},
                "additional_special_tokens": ["<z>"],
            }
        },
    ),
    "added_tokens.json": (
        {"eos_token": "<y>"},
        {"added_tokens": {"<x>": 10000, "<y>": 9999, "<new>": 9998}},
    ),
    "the decoder supersedes both": (
        {"added_tokens_decoder": {"9999": {"content": "<new>"}}, "unk_token": "<unk>"},
        {"added_tokens": {"<x>": 9998}, "special_tokens_map": {"eos_token": "</s>"}},
    ),
}


@pytest.mark.parametrize("name", DECLARATIONS)
def test_declared_tokens(probe, tmp_path, document, name):
    config, others = DECLARATIONS[name]
    size = probe("load", file=write(tmp_path, document, config, **others))
    reference = AutoTokenizer.from_pretrained(tmp_path)
    ids = reference.encode(TEXT)
    assert (size, probe("encode", text=TEXT, add_special_tokens=True)) == (len(reference), ids)
    shown = reference.decode(ids, skip_special_tokens=True)
    assert probe("decode", ids=ids, skip_special_tokens=True) == shown


def test_an_empty_table_of_extras_hides_no_others(probe, tmp_path, document):
    """transformers 4 saves both keys."""
    config = {"extra_special_tokens": {}, "additional_special_tokens": ["<s>"]}
    probe("load", file=write(tmp_path, document, config))
    ids = probe("encode", text="<s>", add_special_tokens=False)
    assert ids == [document["model"]["vocab"]["<s>"]]


@pytest.mark.parametrize(
    ("config", "template", "starts"),
    [
        ({"tokenizer_class": "LlamaTokenizerFast"}, None, 1),
        ({"tokenizer_class": "GemmaTokenizer", "add_eos_token": True}, None, 1),
        ({"tokenizer_class": None}, None, 1),
        ({"tokenizer_class": "LlamaTokenizerFast"}, "<s> $A", 1),
        ({"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False}, None, 0),
        ({"tokenizer_class": "LlamaTokenizerFast", "bos_token": None}, None, 0),
        ({"tokenizer_class": "Qwen2Tokenizer"}, None, 0),
        ({}, None, 0),
    ],
)
def test_add_bos_token(probe, tmp_path, document, config, template, starts):
    tokenizer = Tokenizer.from_str(json.dumps(document))
    start = tokenizer.token_to_id("<s>")
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=[("<s>", start)]
        )
    config = {"add_bos_token": True, "bos_token": token("<s>"), "eos_token": "</s>"} | config
    probe("load", file=write(tmp_path, json.loads(tokenizer.to_str()), config))
    ids = tokenizer.encode("a b", add_special_tokens=False).ids
    assert probe("encode", text="a b", add_special_tokens=True) == [start] * starts + ids
    assert probe("encode", text="a b", add_special_tokens=False) == ids


@pytest.mark.parametrize(
    ("config", "others", "words"),
    [
        ({"split_special_tokens": True}, {}, "tokenizer_config.json: split_special_tokens"),
        ({"additional_special_tokens": [7]}, {}, r"additional_special_tokens\[0\]"),
        ({"added_tokens_decoder": {"x": {"content": "y"}}}, {}, "expected an id"),
        ({}, {"added_tokens": {"<x>": "7"}}, "added_tokens.json: <x>: expected an integer"),
    ],
)
def test_names_a_faulty_declaration(probe, tmp_path, document, config, others, words):
    with pytest.raises(ValueError, match=words):
        probe("load", file=write(tmp_path, document, config, **others))


def test_refuses_bytes_that_transformers_saved_as_llamas(probe, tmp_path, document):
    from transformers import LlamaTokenizer

    model = copy.deepcopy(document["model"])
    merges = [*map(tuple, model["merges"])]
    LlamaTokenizer(vocab=model["vocab"], merges=merges).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r'tokenizer\.json: .* found "onelineoftext"'):
        probe("load", file=str(tmp_path / "tokenizer.json"))


@pytest.mark.parametrize(
    ("family", "part", "stage"),
    [
        ("granite", "decoder", None),
        ("granite", "decoder", decoders.Metaspace()),
        ("granite", "pre_tokenizer", None),
        ("granite", "pre_tokenizer", pre.Sequence([pre.Whitespace(), pre.ByteLevel()])),
        ("granite", "normalizer", normal.Replace(" ", "")),
        ("mistral", "decoder", decoders.Metaspace()),
        ("mistral", "pre_tokenizer", pre.ByteLevel()),
    ],
)
def test_refuses_a_stage_that_changes_the_text(probe, tmp_path, family, part, stage):
    broken = FAMILIES[family]() | {part: stage and json.loads(stage.__getstate__())}
    with pytest.raises(ValueError, match="does not suit its vocabulary"):
        probe("load", file=write(tmp_path, broken, {}))


def test_a_normalizer_may_change_the_text(probe, tmp_path):
    stages = [normal.NFKD(), normal.Lowercase(), normal.Replace("\t", " "), normal.Strip()]
    probe("load", file=write(tmp_path, byte_level(normalizer=normal.Sequence(stages)), {}))
    ids = probe("encode", text=" A\tB", add_special_tokens=False)
    assert probe("decode", ids=ids, skip_special_tokens=False) == "a b"
