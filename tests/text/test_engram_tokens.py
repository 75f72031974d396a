"""Engram's token map, against the normalizers of the `tokenizers` package, as DeepSeek uses."""

import itertools
import re

from tokenizers import AddedToken
from tokenizers import normalizers as normal

from tests.text.test_tokenizer import FAMILIES, load, save_and_load

FOLD = normal.Sequence([normal.NFKC(), normal.NFD(), normal.StripAccents(), normal.Lowercase()])
ALIKE = [
    ["Été", " ete\r\n", "ＥＴＥ", "\u2028e\u0301te\u20dd"],
    [" ", "\n\n\t", "\u3000", " \u0301 "],
    ["a  b", "A\u00a0\nB"],
    ["कि", "क"],
]
# Nothing is left of the first four, and the others are not whole characters or look so.
UNLIKE = ["\u0301", "\u0300", "\u2028", "\u2029", "x\ufffd", "X\ufffd"]


def expected_map(tokenizer):
    def key(token):
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:
            return tokenizer.id_to_token(token)
        folded = re.sub("[ \t\r\n]+", " ", FOLD.normalize_str(text))
        return folded if folded == " " else normal.Strip().normalize_str(folded) or text

    ids = {}
    return [ids.setdefault(key(token), len(ids)) for token in range(tokenizer.get_vocab_size())]


def test_tokens_that_read_alike_share_an_id(probe, tmp_path):
    added = [AddedToken(text, normalized=False) for text in itertools.chain(*ALIKE, UNLIKE)]
    reference = save_and_load(probe, tmp_path, FAMILIES["deepseek-v3"](), added)
    ids = probe("engram")
    assert ids == expected_map(reference)
    assert len({ids[reference.token_to_id(text)] for text in ALIKE[1]}) == 1
    assert len({ids[reference.token_to_id(text)] for text in UNLIKE}) == len(UNLIKE)


def test_published(probe, hub_folder):
    reference = load(probe, hub_folder / "tokenizer.json")
    assert probe("engram") == expected_map(reference)
