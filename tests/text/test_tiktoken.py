"""Equality with the `tiktoken` package, on a vocabulary in the form of Kimi's."""

import json

import pytest

from tests.text.test_tokenizer import TEXTS
from tests.text.tiktoken_folder import write_tiktoken


def load(probe, folder):
    return probe("load", file=str(folder / "tokenizer.json"))


def test_ids_and_text_are_tiktokens(probe, tmp_path):
    reference = write_tiktoken(tmp_path)
    assert load(probe, tmp_path) == reference.n_vocab
    marked = f"[BOS]a<think>b [PAD]<|reserved_token_{reference.n_vocab - 2}|><|im_end|>"
    runs = ["q" * count for count in range(1, 12)]
    for text in [*TEXTS, marked, "xqzjw", "xqzjwa", *runs, "中文EnglishWords'LL漢字 〆々"]:
        ids = reference.encode(text, allowed_special="all")
        assert probe("encode", text=text, add_special_tokens=True) == ids, ascii(text[:200])
        assert probe("decode", ids=ids, skip_special_tokens=False) == text
    ids = reference.encode(marked, allowed_special="all")
    assert probe("decode", ids=ids, skip_special_tokens=True) == "a<think>b "


@pytest.mark.parametrize(
    ("line", "text", "words"),
    [
        (2, "cXE=", "line 3: expected a new token .* the rank 2"),
        (2, "cXE= 3", "line 3: .* the rank 2"),
        (2, "c*E= 2", "line 3: .* Base64"),
        (2, "PA== 2", "line 3: expected a new token"),
        (0, "PDw8PDw= 0", "a token for each byte, found none for 0x3c"),
    ],
)
def test_names_a_faulty_line(probe, tmp_path, line, text, words):
    write_tiktoken(tmp_path)
    lines = (tmp_path / "tiktoken.model").read_text().splitlines()
    lines[line] = text
    (tmp_path / "tiktoken.model").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=f"tiktoken.model: .*{words}"):
        load(probe, tmp_path)


def test_refuses_a_config_that_does_not_suit_the_ranks(probe, tmp_path):
    last = str(write_tiktoken(tmp_path).n_vocab - 1)
    for changes, words in [
        ({"tokenizer_class": "QWenTokenizer"}, 'tokenizer_class: expected "TikTokenTokenizer"'),
        ({"added_tokens_decoder": {"5": {"content": "[BOS]"}}}, r"decoder\.5: expected an id from"),
        ({"added_tokens_decoder": {last: {"content": "qq"}}}, 'expected a new token, found "qq"'),
    ]:
        config = {"tokenizer_class": "TikTokenTokenizer"} | changes
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match=words):
            load(probe, tmp_path)
