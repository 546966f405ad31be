import collections
import json
import random
import unicodedata

import numpy as np
import pytest
import tokenizers

from fnets.data import Tokenizer, read, word_offsets
from fnets.runtime import spool
from fnets.runtime.tokenizing import blocks, counting
from fnets.runtime.tokenizing.library import spell
from fnets.runtime.tokenizing.rules import text_rules
from fnets.runtime.tokenizing.tokenizer import are_known, extended

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "play", "##ing", "cafe", "."]


def library_ids(definition, text, **options):
    loaded = tokenizers.Tokenizer.from_str(definition)
    return (loaded.compile() if hasattr(loaded, "compile") else loaded).encode(text, **options).ids


@pytest.mark.parametrize(
    "text, tokens",
    [
        ("A FINE film!!<br /><BR>It’s 3.5", "a fine film ! ! it ' s 3 . 5"),
        ("Cafe\u0301 CAFÉ ﬁne Ａb\u00a0c so\u00adft", "café café fine ab c soft"),
        ("हिन्दी अच्छी। 좋은 영화", "हिन्दी अच्छी । 좋은 영화"),
        ("好电影。DVDがスキ", "好 电 影 。 dvd が ス キ"),
        ("ไม่ดีเลย", "ไม่ ดี เล ย"),
        ("good👍👍 ❤\ufe0f 5€ a\x00b", "good 👍 👍 ❤ 5 € a b"),
    ],
)
def test_how_text_is_split(text, tokens):
    assert Tokenizer.learn([text]).tokens(text) == tokens.split()


def test_the_vocabulary_is_ordered_and_limited():
    texts = ["b c c", "a d d d " + "x" * 101]
    assert Tokenizer.learn(texts).vocabulary == ["d", "c", "a", "b", "<unk>"]
    assert Tokenizer.learn(texts, min_count=2).vocabulary == ["d", "c", "<unk>"]
    small = Tokenizer.learn(iter(texts), vocab_size=2)
    assert (small.vocab_size, small.unknown_id, small.encode(["d a", ""]).to_list()) == (2, 1, [[0, 1], []])
    assert Tokenizer.learn([]).encode([]).to_list() == []


def test_counting_agrees_with_the_stored_definition(monkeypatch):
    monkeypatch.setattr(counting, "_MOST_PENDING", 5000)
    parts = [*map(chr, range(128)), *"éİΣßǰJ中ไม่＜…\u0338\u030c\u0301\u00ad\u200b\u00a0\u0085😀", "<br />", "<br", "/>"]
    parts += ["Word", "eightchr", "ninechars"] * 10
    rng = random.Random(0)
    texts = ["".join(rng.choices(parts, k=rng.randrange(30))) for _ in range(3000)]
    expected = collections.Counter(b"".join(spell(text_rules(), texts)).decode().split(" ")[:-1])
    assert counting.count_words((texts[i : i + 100] for i in range(0, 3000, 100)), 0) == expected
    tokenizer = Tokenizer.learn(texts)
    counts = np.bincount(tokenizer.encode(texts).values[: expected.total()], minlength=tokenizer.vocab_size)
    assert dict(zip(tokenizer.vocabulary, counts.tolist(), strict=True)) == expected | {"<unk>": 0}


def test_counting_forgets_rare_words_to_bound_its_memory(monkeypatch):
    monkeypatch.setattr(counting, "_MOST_PENDING", 0)
    monkeypatch.setattr(counting, "_MOST_DISTINCT", 20)
    counts = counting.count_words(([f"common rare{i}"] for i in range(100)), 0)
    assert len(counts) <= 20 and counts["common"] == 100


@pytest.mark.parametrize("characters", [False, True])
def test_blocks_and_spilling_change_nothing(monkeypatch, characters):
    texts = [f"w{i % 7} " * (i % 5 * 40) for i in range(50)]
    tokenizer = Tokenizer.learn(texts, characters=characters)
    expected = [tokenizer.encode([text]).to_list()[0] for text in texts]
    monkeypatch.setattr(blocks, "_BLOCK", 2000)
    monkeypatch.setattr(spool, "_IN_MEMORY", 100)
    ids = tokenizer.encode(iter(texts))
    assert ids.to_list() == expected
    assert ids.values.dtype == np.int32 and not ids.values.flags.writeable


def test_the_library_alone_gives_the_same_ids():
    text = "Ça va? 很好<br />unseen"
    tokenizer = Tokenizer.learn([text[:-3]])
    assert library_ids(tokenizer.to_json(), text) == tokenizer.encode([text]).to_list()[0]
    assert Tokenizer.from_json(tokenizer.to_json()) == tokenizer


def test_words_and_characters():
    learned = Tokenizer.learn([["Zoë", "U.S.", "<unk>"], ["ZOË"]], characters=True)
    tokenizer = Tokenizer.from_json(learned.to_json())
    (words, empty) = tokenizer.encode([[unicodedata.normalize("NFD", "Zoë"), "u.s.", "Z?", ""], []]).to_list()
    assert [[tokenizer.vocabulary[id].removeprefix("CHAR:") for id in word] for word in words] == [
        ["zoë", "Z", "o", "ë"],
        ["u.s.", "u", ".", "<unk>", "."],
        ["<unk>", "Z", "<unk>"],
        ["<unk>"],
    ]
    assert "characters=True" in repr(tokenizer) and empty == [] and words[2][0] != words[2][2]
    assert library_ids(tokenizer.to_json(), "U.S.") == words[1][:1]
    assert Tokenizer.learn([list("abcdefgh")], characters=True, vocab_size=7).vocab_size == 7


def test_a_bert_tokenizer_neither_pads_nor_cuts(tmp_path):
    definition = json.loads(Tokenizer.from_words(PIECES).to_json())
    definition["truncation"] = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    definition["post_processor"] = {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    bert = Tokenizer.from_file(tmp_path / "tokenizer.json")
    assert bert.encode(["Playing café. x", ""]).to_list() == [[4, 5, 6, 7, 1], []]
    assert bert.encode([["playing", "\u200b", "."]]).to_list() == [[[4, 5], [1], [7]]]


def test_a_file_in_the_newer_layout_loads_everywhere():
    definition = json.loads(Tokenizer.from_words(PIECES).to_json())
    single = [{"ids": [2], "type_id": 0}, {"seq": "A", "type_id": 0}, {"ids": [3], "type_id": 0}]
    definition |= {
        "version": "2.0",
        "piece_normalizer": None,
        "normalizer": {
            "type": "Replace",
            "pattern": {"Regex": {"pattern": "P+", "syntax": "oniguruma"}},
            "content": "p",
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"seq": "B", "type_id": 1}],
        },
    }
    stored = Tokenizer.from_json(json.dumps(definition)).to_json()
    assert json.loads(stored)["version"] == "1.0"
    assert library_ids(stored, "PPlaying") == [2, 4, 5, 3]


@pytest.mark.parametrize("content", ["the\r\ncat\r\n\r\n", "the 90\ncat 7\n", "cat\t1\nthe\t0\n"])
def test_a_vocabulary_file(tmp_path, content):
    (tmp_path / "vocab.txt").write_text(content, newline="")
    assert Tokenizer.from_file(tmp_path / "vocab.txt").encode(["The cat sat"]).to_list() == [[0, 1, 2]]


def test_a_list_of_words():
    assert Tokenizer.from_words(["<unk>", "Bill", "bill"]).encode(["bill Bill x"]).to_list() == [[2, 1, 0]]
    with pytest.warns(UserWarning, match="No text can give 1 .*new york"):
        Tokenizer.from_words(["new york", "é", "."])


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.json", "{", "not a usable tokenizer.json"),
        ("a.json", '{"the": 0}', "no 'model'"),
        ("a.json", '{"model": {"type": "Odd"}}', "cannot load it"),
        ("a.txt", "a\n\nb\n", "Line 2 .* is empty"),
        ("a.txt", "a\nb\na\n", "'a' twice, as ids 0 and 2"),
        ("a.txt", "", "vocabulary is empty"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        Tokenizer.from_file(tmp_path / name)


@pytest.mark.parametrize(
    "texts, message",
    [
        ("a text", r"pass \[text\]"),
        (None, "type NoneType"),
        (["a", None], "Text 1 is None"),
        ([float("nan")], "Text 0 is nan"),
        (["a", ["b"]], "Text 1 is a list of words"),
        ([["b"], "a"], "Text 1 is a string"),
        ([[1, 2]], "1 among its words"),
        (["a", "\ud800"], "Text 1 holds a lone surrogate"),
        (["a" * 10_000_001], "limit of 10,000,000"),
    ],
    ids=range(9),
)
def test_bad_texts(texts, message):
    for call in (Tokenizer.learn, Tokenizer.from_words(["a"]).encode):
        with pytest.raises((TypeError, ValueError), match=message):
            call(texts)


def test_every_word_of_trec_is_known(public_data):
    texts = read(public_data / "trec" / "train.csv.gz").texts
    tokenizer = Tokenizer.learn(texts)
    counts = np.bincount(tokenizer.encode(texts).values)
    assert len(counts) == tokenizer.unknown_id and (np.diff(counts) <= 0).all()


@pytest.mark.parametrize(
    "text, words",
    [
        ('"Don\'t," said O’Brien of the U.S. (AT&T)...', '" Do n\'t , " said O’Brien of the U.S. ( AT&T ) ...'),
        ("Zoe\u0308 paid 1,000.50€\tat 10:30.", "Zoe\u0308 paid 1,000.50 € at 10:30 ."),
        ("हिन्दी। 東京へ ไม่ดี", "हिन्दी । 東 京 へ ไม่ ดี"),
        ("\ufeffhi👩\u200d🔧 \x00", "hi 👩\u200d🔧"),
        ("", ""),
    ],
)
def test_word_offsets(text, words):
    assert [text[start:end] for start, end in word_offsets(text)] == words.split()


def test_a_long_run_of_initials_is_split():
    assert word_offsets("a." * 50_000 + "a")[-1] == (100_000, 100_001)


def test_common_marks_can_be_left_out():
    text = 'Well… "so-so" (isn’t it?), 7/10!'
    tokenizer = Tokenizer.learn([text], punctuation=False)
    expected = ["well", "so", "so", "isn", "t", "it", "?", "7", "10", "!"]
    assert tokenizer.tokens(text) == expected
    assert sorted(tokenizer.vocabulary) == sorted({*expected, "<unk>"})


def test_ids_decode_by_the_tokenizers_own_decoder():
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "BPE", "vocab": {"▁": 0, "a": 1, "B": 2, "▁a": 3}, "merges": [["▁", "a"]]}
    tokenizer = Tokenizer.from_json(
        json.dumps({"version": "1.0", "model": model, "pre_tokenizer": spaces, "decoder": spaces})
    )
    assert tokenizer.decode(tokenizer.encode(["aB B a"])[0]) == "aB B a" and tokenizer.decode([]) == ""
    with pytest.raises(ValueError, match="The id 4 is outside the vocabulary"):
        tokenizer.decode([4])


def test_unknown_words_are_spelled_as_the_library_spells_them():
    tokenizer = Tokenizer.learn(["a cat sat", "cats"], spelling=True)
    text = "Cat acts, a cxt"
    assert tokenizer.tokens(text) == ["cat", "a", "##c", "##t", "##s", "<unk>", "a", "c", "<unk>", "##t"]
    (ids,) = tokenizer.encode([text]).to_list()
    assert library_ids(tokenizer.to_json(), text) == ids
    assert np.flatnonzero(are_known(tokenizer, np.array(ids[:7]))).tolist() == [0, 6]
    assert Tokenizer.learn(["a cat sat", "cats"] * 3, spelling=True, vocab_size=9).vocab_size <= 9


@pytest.mark.parametrize("options", [{}, {"punctuation": False}, {"spelling": True}, {"characters": True}])
def test_an_extended_tokenizer_keeps_its_ids_and_its_rules(options):
    before = Tokenizer.from_json(Tokenizer.learn(["a cat, a dog"], **options).to_json())
    after, whole = extended(before, ["Zoë, a bird"]), Tokenizer.learn(["a cat, a dog", "Zoë, a bird"], **options)
    assert after.vocabulary[: before.vocab_size] == before.vocabulary
    assert sorted(after.vocabulary) == sorted(whole.vocabulary)
    assert after.tokens("ZOË, a cab") == whole.tokens("ZOË, a cab")
    assert extended(before, ["Zoë, a bird"], 1).vocab_size == before.vocab_size + 1


def test_a_tokenizer_of_pieces_is_not_extended():
    assert extended(pieces := Tokenizer.from_words(PIECES), ["zebra"]) is pieces


def test_an_added_token_keeps_its_spelling_in_a_vocabulary_of_bytes():
    split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "special"], False) | {"normalized": True}
    runs = [" " * count for count in range(2, 22)]
    vocab = {token: id for id, token in enumerate(["a", "Ġ", *runs])}
    added = [{"id": vocab[run], "content": run, **flags} for run in runs]
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    definition = {"version": "1.0", "added_tokens": added, "pre_tokenizer": split, "decoder": split, "model": model}
    assert Tokenizer.from_json(json.dumps(definition)).vocabulary == list(vocab)


@pytest.mark.parametrize("characters", [False, True])
def test_turkish_and_greek_capitals_are_the_words_that_were_learned(characters):
    small, capital = ["iyi", "οδός", "σοφός"], ["İyi", "ΟΔΌΣ", "ΣΟΦΌΣ"]
    tokenizer = Tokenizer.learn([small], characters=characters)
    assert [tokenizer.vocabulary[ids[0]] for ids in tokenizer.encode([capital]).to_list()[0]] == small
