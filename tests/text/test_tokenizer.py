"""Equality with the `tokenizers` package."""

import json
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as normal
from tokenizers import pre_tokenizers as pre

from tests.text.sample_texts import SAMPLES, random_texts

TEXTS = SAMPLES + random_texts(300, seed=1)
TRAINING_TEXTS = SAMPLES[:8] + random_texts(200, seed=2)

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PUNCTUATION = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
LEAD = r"[^\r\n\p{L}\p{N}]?"
QWEN = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}|{PUNCTUATION}|{SPACES}"
LLAMA_3 = rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{PUNCTUATION}|{SPACES}"
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
]
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}|{PUNCTUATION}|{SPACES}"
)

ADDED_TOKENS = [
    AddedToken("<|end|>", special=True),
    AddedToken("<|end|>|>", special=True),
    AddedToken("<think>", normalized=False),
    AddedToken("</think>", normalized=True),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, special=True),
    AddedToken("\t\t", normalized=False),
    AddedToken("word", single_word=True, normalized=False),
    AddedToken("cafe\u0301", normalized=True),
]
START = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def train(model=None, alphabet=(), **components):
    tokenizer = Tokenizer(models.BPE(**(model or {})))
    for name, component in components.items():
        setattr(tokenizer, name, component)
    specials = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=1500, special_tokens=specials, initial_alphabet=[*alphabet], show_progress=False
    )
    tokenizer.train_from_iterator(TRAINING_TEXTS, trainer)
    return json.loads(tokenizer.to_str())


def byte_level(*splits, **components):
    stages = [pre.Split(Regex(expression), "isolated") for expression in splits]
    last = pre.ByteLevel(add_prefix_space=False, use_regex=not splits)
    defaults = {"pre_tokenizer": pre.Sequence([*stages, last]), "decoder": decoders.ByteLevel()}
    return train(alphabet=pre.ByteLevel.alphabet(), **defaults | components)


def sentence_piece(fallback_bytes=range(256), **components):
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    decoder = decoders.Sequence([*stages, decoders.Strip(" ", 1, 0)])
    model = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    document = train(model, **{"decoder": decoder, "post_processor": START} | components)
    vocabulary = document["model"]["vocab"]
    for byte in fallback_bytes:
        vocabulary.setdefault(f"<0x{byte:02X}>", len(vocabulary))
    return document


def gemma():
    """transformers' own Gemma pipeline, around a small vocabulary of the same make."""
    from transformers import GemmaTokenizer

    # With no pre-tokenizer, merges cross spaces, as some of Gemma's do.
    trained = sentence_piece(normalizer=normal.Replace(" ", "▁"))["model"]
    tokenizer = GemmaTokenizer(
        vocab=trained["vocab"], merges=[*map(tuple, trained["merges"])], add_bos_token=True
    )
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    runs = [unit * count for unit in "\n\t▁" for count in range(2, 32)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["\n", "<table>", *runs]])
    return json.loads(tokenizer.backend_tokenizer.to_str())


def with_merges_as_strings(document):
    document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]
    return document


def without_some_merges(document):
    """Leaves tokens that only ignore_merges can reach."""
    del document["model"]["merges"][::5]
    document["model"]["ignore_merges"] = True
    return document


def without_spaces(document):
    """A vocabulary that can spell a space must give text back, and this one need not."""
    text = json.dumps(document, ensure_ascii=False)
    return json.loads(text.translate({ord("▁"): 0xF0001, ord("Ġ"): 0xF0002}))


def metaspace(scheme, split):
    options = {"prepend_scheme": scheme, "split": split}
    return train(
        {"unk_token": "<unk>"},
        pre_tokenizer=pre.Metaspace(**options),
        decoder=decoders.Metaspace(**options),
    )


FAMILIES = {
    "qwen3": lambda: byte_level(
        QWEN, normalizer=normal.NFC(), post_processor=processors.ByteLevel()
    ),
    "llama3-glm": lambda: without_some_merges(
        byte_level(LLAMA_3, post_processor=processors.Sequence([processors.ByteLevel(), START]))
    ),
    "deepseek-v3": lambda: with_merges_as_strings(
        byte_level(*DEEPSEEK, normalizer=normal.Sequence([]))
    ),
    "kimi": lambda: byte_level(KIMI),
    "granite": byte_level,
    "prefix-space": lambda: byte_level(
        pre_tokenizer=pre.Sequence([pre.ByteLevel(add_prefix_space=True), pre.Digits(True)]),
        post_processor=processors.TemplateProcessing(
            single="<s> <s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
        ),
    ),
    "llama2-mixtral": lambda: sentence_piece(
        normalizer=normal.Sequence([normal.Prepend("▁"), normal.Replace(" ", "▁")])
    ),
    "gemma3": gemma,
    "mistral": lambda: sentence_piece(
        pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)
    ),
    "some-fallback-bytes": lambda: sentence_piece(range(0xE2), pre_tokenizer=pre.Metaspace()),
    "metaspace-always": lambda: metaspace("always", split=True),
    "metaspace-first": lambda: metaspace("first", split=True),
    "metaspace-never": lambda: metaspace("never", split=False),
    "no-unknown-no-decoder": lambda: without_spaces(train(pre_tokenizer=pre.Whitespace())),
}


def load(probe, file):
    reference = Tokenizer.from_file(str(file))
    assert probe("load", file=str(file)) == reference.get_vocab_size()
    return reference


def save_and_load(probe, folder, document, added_tokens=()):
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.add_tokens([*added_tokens])
    saved = json.loads(tokenizer.to_str())
    saved["model"]["merges"] = document["model"]["merges"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return load(probe, folder / "tokenizer.json")


def assert_same(probe, reference, texts):
    for index, text in enumerate(texts):
        add, skip = index % 2 == 0, index % 3 == 0
        ids = reference.encode(text, add_special_tokens=add).ids
        assert probe("encode", text=text, add_special_tokens=add) == ids, ascii(text[:200])
        decoded = reference.decode(ids, skip_special_tokens=skip)
        assert probe("decode", ids=ids, skip_special_tokens=skip) == decoded, ascii(text[:200])


@pytest.mark.parametrize("family", FAMILIES)
def test_family(probe, tmp_path, family):
    assert_same(probe, save_and_load(probe, tmp_path, FAMILIES[family](), ADDED_TOKENS), TEXTS)


def test_escaped_text_is_encoded_as_if_there_were_no_added_tokens(probe, tmp_path):
    document = FAMILIES["deepseek-v3"]()
    end = save_and_load(probe, tmp_path, document, ADDED_TOKENS).token_to_id("<|end|>")
    plain = Tokenizer.from_str(json.dumps(document | {"added_tokens": []}))
    for text in [*TEXTS, "\ufdd0<think>\ufdd0\ufdd0<\ufdd0think>\ufdd0"]:
        found = probe("encode_escaped", pieces=["<|end|>a", text, "b<|end|>"])
        assert found == [end, *plain.encode(f"a{text}b").ids, end], ascii(text)


def test_gemma_streams_each_character_once_it_is_whole(probe, tmp_path):
    reference = save_and_load(probe, tmp_path, gemma())
    turn = "<start_of_turn>model\n 𓀀ꙮ  a\n\n▁▁\x00<0x41>𓀁<end_of_turn>"
    assert reference.encode(turn).tokens.count("<0xF0>") == 2
    for text in [turn, *TEXTS[:100]]:
        ids = reference.encode(text).ids
        pieces = probe("stream", ids=ids, skip_special_tokens=True)
        assert "".join(pieces) == reference.decode(ids)
        for count in range(min(len(ids), 100)):
            # The reference shows a character that is still incomplete as U+FFFD.
            if not (so_far := reference.decode(ids[:count])).endswith("\ufffd"):
                assert "".join(pieces[:count]) == so_far


def test_published(probe, hub_folder):
    reference = load(probe, hub_folder / "tokenizer.json")
    specials = " ".join(token.content for token in reference.get_added_tokens_decoder().values())
    assert_same(probe, reference, [specials, *TEXTS, *random_texts(1000, seed=3)])


@pytest.mark.parametrize("family", ["qwen3", "kimi", "llama2-mixtral", "gemma3"])
def test_long_runs(probe, tmp_path, family):
    reference = save_and_load(probe, tmp_path, FAMILIES[family]())
    units = ["the", " ", " \n", "a\u0301\u0323"]
    assert_same(probe, reference, [unit * 70_000 + "x" for unit in units])


def assert_same_stage(probe, folder, texts=TEXTS, **component):
    """Gives each of the reference's words a token, so that any other split gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    for name, stage in component.items():
        setattr(tokenizer, name, stage)
    words = {"<unk>"}
    for text in texts:
        if tokenizer.normalizer:
            words.update(tokenizer.normalizer.normalize_str(text))
        else:
            words.update(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    words -= {"▁", "Ġ"}  # as in without_spaces
    vocabulary = {word: index for index, word in enumerate(sorted(words))}
    tokenizer.model = models.BPE(vocabulary, [], unk_token="<unk>", ignore_merges=True)
    assert_same(probe, save_and_load(probe, folder, json.loads(tokenizer.to_str())), texts)


@pytest.mark.parametrize(
    "normalizer",
    [
        normal.NFC(),
        normal.NFD(),
        normal.NFKC(),
        normal.NFKD(),
        normal.Lowercase(),
        normal.ByteLevel(),
        normal.Strip(left=True, right=False),
        normal.Sequence([normal.Strip(), normal.Replace(Regex(r"\s+"), "_"), normal.Prepend(">")]),
    ],
    ids=str,
)
def test_normalizer(probe, tmp_path, normalizer):
    assert_same_stage(probe, tmp_path, normalizer=normalizer)


@pytest.mark.parametrize(
    "stage",
    [pre.Digits(True), pre.Digits(False), pre.Punctuation(), pre.WhitespaceSplit()],
    ids=str,
)
def test_pre_tokenizer(probe, tmp_path, stage):
    assert_same_stage(probe, tmp_path, pre_tokenizer=stage)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split(probe, tmp_path, behavior, invert):
    for pattern in ["-", ".", Regex(r"\s|\d+"), Regex("[a-e]*")]:
        stage = pre.Split(pattern, behavior, invert)
        assert_same_stage(probe, tmp_path, TEXTS[:60], pre_tokenizer=stage)


@pytest.mark.parametrize(
    "expression",
    [
        *[r"\p{N}{1,3}+", r"\d{,2}\.", r"(?:\d\d){1}?\d", r"\p{L}{2,3}?", r"\p{L}++", r"a{|\}"],
        *[r"^.|.$", r"\A.|.\z", r"\b", r"\B.", r"\h+", r"\v", r"\u00e9|\x41|\x{4e2d}", r"(?i)we"],
        *[r"[a-z&&[^aeiou]&&[^t]]+", r"[^a-z&&[^aeiou]]+", r"[^[a-f][^\p{L}]]+", r"[\W\d]+"],
        *[r"[]^]", r"\p{^L}+", r"\p{Katakana}+", r"(.)\1", r"(?<=\s)\S"],
    ],
)
def test_regex_dialect(probe, tmp_path, expression):
    stage = pre.Split(Regex(expression), "isolated")
    assert_same_stage(probe, tmp_path, TEXTS[:100], pre_tokenizer=stage)


@pytest.mark.parametrize("expression", [r"\s+", r"[^\s\p{L}\p{N}]+", r"\w+", r"\p{Han}+"])
def test_class_on_every_character(probe, tmp_path, expression):
    """Unicode 3.2 is old enough for every library's tables to have all its characters."""
    characters = map(chr, range(0x20100))
    text = "".join(c for c in characters if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs"))
    stage = pre.Split(Regex(expression), "isolated")
    assert_same_stage(probe, tmp_path, [text], pre_tokenizer=stage)
