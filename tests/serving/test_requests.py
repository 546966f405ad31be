"""The server's batches, limits and errors, on models whose backend is a few lines of NumPy."""

import concurrent.futures
import json
import socket
import threading

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fnets import inputs
from fnets._serving import app, batching
from fnets.data import Tokenizer
from fnets.runtime import ClassOutput, Columns, EmbeddingOutput, HostModel, NumberOutput, TagOutput
from tests.serving.client import serving, wait_until

WORDS = Tokenizer.from_words(["one", "two", "three", "ask", "poison", "nan", "crash"])
ONE, TWO, THREE, ASK, POISON, NAN, CRASH = WORDS.encode(["one two three ask poison nan crash"]).to_list()[0]
SECRET = "s3cret"


class Counting:
    """Counts the words one, two, three and ask. It notes the size of each batch, and waits while it is shut."""

    def __init__(self):
        self.batches = []
        self.open = threading.Event()
        self.open.set()

    def __call__(self, encoded):
        texts = encoded[0].to_list()
        self.batches.append(len(texts))
        assert self.open.wait(60)
        for text in texts:
            if POISON in text:
                inputs.Ids().encode(["a text"])  # An error that fnets raises.
            if CRASH in text:
                raise RuntimeError(f"{SECRET} in {__file__}")
        counts = np.array([[text.count(word) for word in (ONE, TWO, THREE, ASK)] for text in texts], np.float32)
        return np.where(np.array([[NAN in text] for text in texts]), np.nan, counts)


def embedder(**options):
    return HostModel({"ids": inputs.Text(WORDS, **options)}, Counting(), EmbeddingOutput(4))


@pytest.fixture(autouse=True)
def one_batch_at_once(monkeypatch):
    monkeypatch.setattr(batching, "usable_cores", lambda: 1)


def together(client, model, requests):
    """The responses to these bodies, which all wait in order while an earlier request holds the model."""
    model.backend.open.clear()
    with concurrent.futures.ThreadPoolExecutor(len(requests) + 1) as pool:
        pool.submit(client.outputs, ["one"])
        wait_until(lambda: model.backend.batches)
        futures = []
        for body in requests:
            futures.append(pool.submit(client.post, "/predict", **body))
            wait_until(lambda: client.metric("fnets_queue_requests") == len(futures) + 1)
        model.backend.open.set()
    return [future.result() for future in futures]


def test_waiting_requests_run_as_one_batch_and_each_gets_its_own_answers():
    model = embedder(max_length=3)
    requests = [["one", "two two"], [], [""], ["three one one one one", "what"], [None]]
    with serving(model) as client:
        responses = together(client, model, [{"inputs": texts} for texts in requests])
    assert model.backend.batches == [1, 6]
    assert responses == [(200, {"outputs": model.records(texts)}) for texts in requests]
    assert [record["input_is_cut"] for record in responses[3][1]["outputs"]] == [True, False]


def test_a_second_batch_runs_beside_the_first(monkeypatch):
    monkeypatch.setattr(batching, "usable_cores", lambda: 2)
    model = embedder()
    requests = [["one " * number] for number in range(9)]
    with serving(model) as client:
        responses = together(client, model, [{"inputs": texts} for texts in requests])
    assert model.backend.batches[:2] == [1, 1] and sum(model.backend.batches) == 10 and max(model.backend.batches) == 5
    assert responses == [(200, {"outputs": model.records(texts)}) for texts in requests]


def test_a_bad_request_gets_its_cause_and_its_mates_their_answers(capsys):
    model = embedder()
    requests = [["one"], ["two", "poison"], ["two"], ["one", "nan"], ["one", [7]], ["crash"], ["three"]]
    with serving(model) as client:
        responses = together(client, model, [{"inputs": texts} for texts in requests])
    assert [status for status, _ in responses] == [200, 400, 200, 400, 400, 500, 200]
    for number in (0, 2, 6):
        assert responses[number][1]["outputs"] == model.records(requests[number])
    assert "NaN or infinity for example 1" in responses[3][1]["error"]["message"]
    log = capsys.readouterr().err
    assert "RuntimeError in" in log and SECRET not in log + str(responses) and "/" not in log


def test_a_large_request_runs_in_pieces_between_which_others_get_a_turn():
    model = embedder()
    many = ["one " * (number % 3) for number in range(600)]
    with serving(model) as client:
        large, small = together(client, model, [{"inputs": many}, {"inputs": ["two"]}])
        assert model.backend.batches == [1, 256, 1, 256, 88]
        assert "Counting from example 256" in client.refusal("/predict", inputs=[*many[:300], "poison"])[1]
    assert large[1]["outputs"] == model.records(many) and small[1]["outputs"] == model.records(["two"])


def test_past_a_limit_the_refusal_does_not_wait_for_the_model():
    model = embedder()
    model.backend.open.clear()
    with serving(model, bytes=100, examples=2, queue=2) as client, concurrent.futures.ThreadPoolExecutor() as pool:
        held = [pool.submit(client.outputs, ["one"])]
        wait_until(lambda: model.backend.batches)
        status, message = client.refusal("/predict", inputs=["one " * 30])
        assert status == 413 and "limit of 100 bytes" in message
        assert client.send("POST", "/predict", iter([b" " * 60] * 2))[0] == 413  # In chunks, with no length stated.
        status, message = client.refusal("/predict", inputs=["one"] * 3)
        assert status == 413 and "3 examples, and the limit is 2" in message
        held.append(pool.submit(client.outputs, ["two"]))
        wait_until(lambda: client.metric("fnets_queue_requests") == 2)
        assert client.refusal("/predict", inputs=["one"])[0] == 429
        model.backend.open.set()
        assert [future.result()[0]["embedding"] for future in held] == [[1, 0, 0, 0], [0, 1, 0, 0]]
        assert client.metric("fnets_queue_requests") == 0


def test_an_example_with_too_many_tokens_is_refused_unless_the_model_cuts_it():
    with serving(embedder(), tokens=4) as client:
        assert client.outputs(["one " * 4])[0]["embedding"][0] == 4
        status, message = client.refusal("/predict", inputs=["", "one " * 5])
        assert status == 413 and "Example 1 (from 0) has 5 tokens" in message
    with serving(embedder(max_length=4), tokens=4) as client:
        assert client.outputs(["one " * 5])[0]["input_is_cut"]


def test_a_client_that_stalls_or_leaves_frees_its_place(monkeypatch):
    monkeypatch.setattr(app, "_SECONDS_FOR_A_BODY", 0.05)
    start = b"POST /predict HTTP/1.1\r\nHost: here\r\nContent-Length: 50\r\n\r\n{"
    with serving(embedder(), queue=1) as client:
        with socket.create_connection(("127.0.0.1", client.port)) as stalled:
            stalled.sendall(start)
            assert stalled.recv(100).startswith(b"HTTP/1.1 408")
        with socket.create_connection(("127.0.0.1", client.port)) as gone:
            gone.sendall(start)
        wait_until(lambda: client.metric('fnets_requests_total{path="/predict",status="408"}') == 2)
        assert client.outputs(["one"])


def test_a_body_of_the_wrong_form_is_refused_by_its_cause():
    causes = {
        b"": "not JSON",
        b'{"inputs": ["\xff"]}': "not JSON in UTF-8",
        b"[" * 5000: "not JSON",
        b'["one"]': "must be a JSON object",
        b'{"input": ["one"]}': "has no 'inputs'",
        b'{"inputs": "one"}': "'inputs' must be a list",
        b'{"inputs": [], "threshold": 0.5}': "a key that is not known",
        b'{"inputs": ["one"], "prompt": "other"}': "prompt",
    }
    with serving(embedder()) as client:
        for body, cause in causes.items():
            status, data = client.send("POST", "/predict", body)
            assert status == 400 and cause in json.loads(data)["error"]["message"], body


def test_no_error_or_log_holds_a_value_of_the_request(capsys):
    kinds = {
        "text": inputs.Text(WORDS),
        "words": inputs.Words(WORDS),
        "letters": inputs.Characters.learn(["ab"]),
        "ids": inputs.Ids(9),
        "price": inputs.Number(),
        "day": inputs.Date.learn(["2024-01-31"]),
        "shop": inputs.Category.learn(["a"]),
        "frames": inputs.Vectors([0.0], [1.0]),
    }
    odd = [SECRET, f"{SECRET} {SECRET}", f"1 {SECRET}", f"[{SECRET}", f"2024-01-{SECRET}", 1.5, -1, 2**40, 1e300, True]
    odd += [{SECRET: SECRET}, [SECRET, 1], [1, SECRET], [[SECRET]], [f"{SECRET} a", "b"], [[1], 2], [{}], [None], []]
    odd += [2**70, 10**400, [2**70], [10**400], [[10**400]]]
    models = [{name: one} for name, one in kinds.items()] + [kinds]
    messages = []
    for named in models:
        model = HostModel(named, lambda encoded: np.zeros(len(encoded[0]), np.float32), NumberOutput())
        rows = [dict.fromkeys(kinds) | {name: value} for name in kinds for value in odd] if len(named) > 1 else []
        with serving(model) as client:
            for example in [*odd, *rows]:
                status, body = client.post("/predict", inputs=[example])
                assert status in (200, 400), (named, example)
                messages += [body["error"]["message"]] if status == 400 else []
            messages.append(client.refusal("/predict", inputs=[], prompt=SECRET)[1])
            messages.append(client.refusal("/predict", inputs=[], **{SECRET: 1})[1])
            messages.append(client.refusal(f"/{SECRET}")[1] + client.send("GET", "/metrics")[1].decode())
    assert [message for message in messages if SECRET in message] == []
    assert any("The input 'price': Example 0" in message for message in messages)
    assert capsys.readouterr().err == ""


def test_python_takes_the_dicts_that_a_request_takes():
    def lengths(encoded):
        return np.array([len(ids) for ids in encoded[0].to_list()], np.float32)

    words = inputs.Text(Tokenizer.from_words(["a"]))
    model = HostModel({"ids": words}, lengths, NumberOutput(), Columns(("Subject", "Body")))
    examples = ["a", {"subject": "a", "BODY": "a a", "id": 1}, {"Subject": None, "Body": "a"}]
    assert list(model.predict(examples)) == [1, 3, 1]
    with pytest.raises(ValueError, match=r"example 1 .* has no 'Subject'. Give it all those keys"):
        model.predict(["a", {"body": "a"}])


def test_examples_are_read_as_the_rows_of_json_lines_are():
    digits = inputs.Text(Tokenizer.from_words(["7", "two"]))

    def lengths(encoded):
        return sum(np.array([len(ids) + 10 * (0 in ids) for ids in x.to_list()], np.float32) for x in encoded)

    def values(client, examples):
        return [record["value"] for record in client.outputs(examples)]

    with serving(HostModel({"ids": digits}, lengths, NumberOutput(), Columns(("Subject", "Body")))) as client:
        assert values(client, [7, 7.0, "7", "two"]) == [11, 11, 11, 1]
        assert values(client, [{"subject": 7, "BODY": "two", "id": 1}, {"Subject": None, "Body": "two"}]) == [12, 1]
        assert values(client, ["two", {"subject": 7, "body": "two"}, 7]) == [1, 12, 11]
        assert "has no 'Subject'. Give it all those keys" in client.refusal("/predict", inputs=[{"Body": "two"}])[1]
        assert client.refusal("/predict", inputs=["two"], top=2)[1].endswith("This request takes 'inputs'.")
        assert client.send("POST", "/predict", b'\xef\xbb\xbf{"inputs": []}')[0] == 200
        health = json.loads(client.send("GET", "/health")[1])
        assert health["inputs"] == [{"kind": "text", "columns": ["Subject", "Body"]}]
    with serving(HostModel({"a": digits, "b": digits}, lengths, NumberOutput())) as client:
        assert values(client, [{"A": 7, "b": "two"}, ["two", None]]) == [12, 1] and values(client, []) == []
    series = Columns(("force", "angle"), series="trial")
    with serving(HostModel({"x": inputs.Vectors([0, 0], [1, 1])}, lengths, NumberOutput(), series)) as client:
        assert "in the order 'force', 'angle'" in client.refusal("/predict", inputs=[{"force": [1], "angle": [2]}])[1]
        assert "1e+39" not in client.refusal("/predict", inputs=[[[1e39, 1]]])[1]


def test_the_openai_client_gets_the_vectors_in_either_encoding():
    model = embedder(prompts={"texts": {"query": "ask "}})
    with (
        serving(model) as server,
        openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}/v1", api_key="none", max_retries=0) as client,
    ):
        found = client.embeddings.create(model="any", input=["one two two", ""])
        assert [(item.index, item.embedding) for item in found.data] == [(0, [1, 2, 0, 0]), (1, [0, 0, 0, 0])]
        assert (found.model, found.usage.prompt_tokens) == ("any", 3)
        options = {"encoding_format": "float", "dimensions": 4, "extra_body": {"prompt": "query"}}
        assert client.embeddings.create(model="any", input="three", **options).data[0].embedding == [0, 0, 1, 1]
        with pytest.raises(openai.BadRequestError, match="have 4 dimensions"):
            client.embeddings.create(model="any", input="one", dimensions=2)
        with pytest.raises(openai.BadRequestError, match="ids of another tokenizer"):
            client.embeddings.create(model="any", input=[[1, 2]])


def test_an_embedder_and_a_model_of_pairs_rerank_as_rank_does():
    def shared_words(encoded):
        pairs = zip(encoded[0].to_list(), encoded[1].to_list(), strict=True)
        return np.array([len({*query} & {*passage}) for query, passage in pairs], np.float32)

    text = inputs.Text(WORDS, max_length=6, paired=True)
    documents = ["three", "one two", "", "two " * 9]
    for model in (embedder(max_length=6), HostModel({"a": text, "b": text}, shared_words, NumberOutput())):
        with pytest.warns(UserWarning, match="tokens that the encoder reads"):
            expected = model.rank("one two", documents, top=2)
        with serving(model) as client:
            results = client.post("/rerank", query="one two", documents=documents, top_n=2, return_documents=True)[1]
            assert client.post("/rerank", query="one", documents=[]) == (200, {"results": []})
            assert client.post("/rerank", query="one " * 9, documents=["two"])[1]["results"][0]["input_is_cut"]
        found = [
            (result["index"], result["relevance_score"], result["document"]["text"]) for result in results["results"]
        ]
        assert found == expected and [result["input_is_cut"] for result in results["results"]] == [False, True]


@pytest.mark.parametrize("output", [ClassOutput(["a", "b"]), TagOutput(["O", "B-X"])], ids=["classify", "tag"])
def test_a_path_that_the_model_lacks_names_those_that_it_has(output):
    with serving(HostModel({"ids": inputs.Text(WORDS)}, Counting(), output)) as client:
        for path in ("/rerank", "/v1/embeddings"):
            status, message = client.refusal(path, input="one")
            assert status == 404 and "POST /predict, GET /health" in message
        assert client.send("GET", "/predict")[0] == 405


def test_health_says_when_it_is_warm_and_the_metrics_count():
    warm = threading.Event()
    with serving(embedder(), warm.is_set) as client:
        assert client.send("GET", "/health")[0] == 503 and client.outputs(["one", "two"])
        warm.set()
        status, data = client.send("GET", "/health")
        client.post("/predict")
        families = text_string_to_metric_families(client.send("GET", "/metrics")[1].decode())
    assert status == 200 and json.loads(data)["status"] == "warm"
    samples = {(sample.name, *sample.labels.values()): sample.value for own in families for sample in own.samples}
    assert samples["fnets_requests_total", "/predict", "200"] == samples["fnets_requests_total", "/predict", "400"] == 1
    assert samples["fnets_batch_examples_sum",] == 2 and samples["fnets_warm",] == 1
