"""A tagger on raw texts: they are split as its training words were, and a long one is read in windows."""

import itertools
import json

import numpy as np
import pytest

import fnets
from fnets import Ragged
from fnets.data import Tokenizer, word_offsets
from fnets.inputs import Words
from fnets.runtime.inputs.windows import sentence_ends
from fnets.runtime.long_texts import run_in_windows
from fnets.runtime.splitting import Splitting
from fnets.tasks import Tag
from tests.models.bert_folder import Folder
from tests.support import assert_close


def split(text, *sentences):
    """The words of the text, by what five copies of these sentences teach, after a trip through JSON."""
    learned = Splitting.learn([sentence.split() for sentence in sentences] * 5)
    splitting = Splitting.from_json(json.loads(json.dumps(learned.to_json())))
    return " ".join(text[start:end] for start, end in splitting.offsets(text))


@pytest.mark.parametrize(
    ("sentence", "text", "words"),
    [
        ("Mr. Lee left Ace Corp. today .", "Mr. Bo, of Ace Corp., left.", "Mr. Bo , of Ace Corp. , left ."),
        ("Ace Corp. is here .", "It is Ace Corp.", "It is Ace Corp ."),
        ("J. Lee did n't go .", "K. Bo isn't here.", "K. Bo is n't here ."),
        ("a well - known man .", "a long-lost friend", "a long - lost friend"),
        ("I don't know .", "Bo isn't Ann's.", "Bo isn't Ann's ."),
        ("I don ' t know .", "Bo isn't here.", "Bo isn ' t here ."),
        ("l' homme est là .", "l'ami d’Anne", "l' ami d’ Anne"),
        ("@ann likes #cats !", "@bo likes #dogs!", "@bo likes #dogs !"),
        ("see example.org now .", "See other.net.Then go.", "See other.net . Then go ."),
        ("Yes, it is.", "No, it was.", "No, it was."),
        ("北京 大学 很 大 。", "北京很大。大学", "北京 很 大 。 大学"),
    ],
)
def test_a_text_is_split_as_the_training_words_were(sentence, text, words):
    assert split(text, sentence) == words


def test_a_word_stays_whole_only_if_it_mostly_did():
    assert split("no. five", "it is no. one .", "no . I said no . Go", "so no . Go") == "no . five"


def test_nothing_is_kept_that_one_example_alone_has():
    sentences = [["Mr.", "Lee", "."], ["Mr.", "Bo", "."], ["ann@example.org", "ann@example.org", "."]]
    assert Splitting.learn(sentences).to_json() == {"whole": ["Mr."]}
    assert "a|@a" in Splitting.learn(sentences, min_count=1).joined


def test_any_splitting_covers_the_text_and_the_plain_one_is_word_offsets():
    rng = np.random.default_rng(0)
    parts = [*"aB1.-'’,@ \t\u200b\u0301字😀ก", "n't", "'s", "U.S.", "...", "Mr."]

    def text():
        return "".join(rng.choice(parts, rng.integers(0, 9)))

    for _ in range(30):
        learned = Splitting.learn([[text(), text(), text()] for _ in range(4)] * 5)
        for one in (text() for _ in range(30)):
            usual = word_offsets(one)
            assert Splitting().offsets(one) == usual
            found = learned.offsets(one)
            assert all(start < end for start, end in found)
            assert [at for span in found for at in range(*span)] == [at for span in usual for at in range(*span)]


def lookup(params, ids):
    return fnets.ops.embedding(fnets.ops.sequence_pool(ids, "first"), params)


def test_the_splitting_reaches_spans_records_and_the_artifact(tmp_path):
    sentences = [["Mr.", "Lee", "left", "."]] * 2
    words = Words.learn(sentences, tokenizer=Tokenizer.learn(sentences, characters=True))
    task = Tag(["O", "B-PER", "I-PER"])
    table = np.zeros((words.size, 3), np.float32)
    table[[words.tokenizer.vocabulary.index(word) for word in ("mr.", "lee")], [1, 2]] = 9
    fnets.save(fnets.Model.from_module(lookup, table, inputs=words, task=task), tmp_path / "m.fnets", platforms=["cpu"])
    model = fnets.load(tmp_path / "m.fnets")
    assert model.spans(["So Mr. Lee left."]) == [[("PER", 3, 10, "Mr. Lee")]]
    (record,) = model.records(["Mr. Lee left."])
    assert (record["words"], record["tags"]) == (sentences[0], ["B-PER", "I-PER", "O", "O"])
    assert type(record["text"]) is str

    as_stored_by_older_releases = Words.from_stored({"max_length": None, "reserved": 0, "cut": "right"}, words.files)
    assert len(as_stored_by_older_releases.encode(["Mr. Lee"])[0]) == 3
    assert len(as_stored_by_older_releases.grown(sentences, None).encode(["Mr. Lee"])[0]) == 2


def test_sentences_end_after_their_quotes_and_not_at_abbreviations():
    sentences = ['Mr . J . Lee said " Go ! "', '" Why ? " she asked .', "It is approx . five ...", "Yes"]
    lengths = [len(sentence.split()) for sentence in sentences]
    assert sentence_ends(" ".join(sentences).split()) == list(itertools.accumulate(lengths))


@pytest.mark.slow
def test_a_long_text_gets_the_tags_of_its_sentences(tmp_path):
    Folder(tmp_path, head="Token", labels=("A", "B", "C"))
    model = fnets.pretrained(tmp_path).with_span_confidence()
    sentences = ["Ann films badly.", "a good film.", "bad.", "a film goodly."]
    whole = model.scores(["a bad film", "", " ".join(sentences), "good"])
    apart = model.scores(["a bad film", *sentences, "good"])
    assert whole["tags"].lengths.tolist() == [3, 0, 14, 1]
    assert_close(whole["probabilities"].values[:18], apart["probabilities"].values[:18])
    assert not model.records([" ".join(sentences)])[0]["input_is_cut"]


def test_windows_are_as_long_as_the_training_examples(tmp_path):
    Folder(tmp_path)
    encoder = fnets.models.Encoder.from_pretrained(tmp_path)
    words = Words.learn(
        [["good", ".", "bad", "."]],
        tokenizer=fnets.recipes.recipe_for(encoder).tokenizer(),
        limits=fnets.recipes.recipe_for(encoder).reading_limits(),
    )
    windows = words.windows(words.encode(["good. bad. film. a good good film. bad."]))
    assert [(window.start, window.end) for window in windows] == [(0, 4), (4, 6), (6, 11), (11, 13)]


def test_every_word_of_a_long_sentence_gets_one_tag_from_a_window_that_fits():
    rng = np.random.default_rng(0)
    words = Words(Tokenizer.from_words(list(map(str, range(40)))), max_length=10, reserved=2, sentences=1)

    def tag_by_id(encoded):
        windows = encoded[0].to_list()
        assert all(len(window) == 1 or sum(map(len, window)) <= 8 for window in windows)
        return Ragged.from_sequences([[word[0] + 100 * rng.integers(2) for word in window] for window in windows])

    def margins(encoded):
        lengths = encoded[0].lengths
        return Ragged.from_sequences([np.minimum(np.arange(n), np.arange(n)[::-1]) for n in lengths])

    for _ in range(40):
        texts = [[[n] * rng.choice([1, 1, 1, 2, 4, 9]) for n in range(length)] for length in (2, rng.integers(40), 0)]
        tags = run_in_windows(tag_by_id, {"ids": words}, Tag("ab"), (Ragged.from_sequences(texts),))
        assert [[tag % 100 for tag in own] for own in tags.to_list()] == [list(range(len(text))) for text in texts]
    found = run_in_windows(margins, {"ids": words}, Tag("ab"), (Ragged.from_sequences([[[1]] * 32]),))
    assert min(found.to_list()[0][1:-1]) >= 1
