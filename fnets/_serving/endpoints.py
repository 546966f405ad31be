"""What each POST takes and gives: from the JSON of a request to a query whose answer is the JSON of the response."""

import base64
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fnets._serving.examples import read_examples
from fnets._serving.limits import WRITTEN_TOKENS, Refusal
from fnets.runtime import IS_CUT, HostModel, Query, can_rank, example_sizes, marked_examples, ranking_query

Body = Mapping[str, Any]

_JSON_TYPES: dict[type, str] = {str: "a string", list: "a list", int: "a whole number", bool: "true or false"}
# The options of `generate` that a client may set. With `special_tokens`, it could write the turns of others.
_GENERATING = ("max_tokens", "beam", "temperature", "top_k", "top_p", "stop", "seed", "repetition_penalty")


class Call(NamedTuple):
    """A request whose form has been checked. `prepare` encodes its examples, which may take long."""

    examples: int
    prepare: Callable[[], Query]


Endpoint = Callable[[HostModel, Body], Call]


def _check_keys(body: Body, required: tuple[str, ...], optional: tuple[str, ...]) -> None:
    """A key that is not known may ask for another answer, so it is refused."""
    usage = f"This request takes {' and '.join(map(repr, required))}"
    if optional:
        usage += f", and may have {', '.join(map(repr, optional))}"
    for key in required:
        if body.get(key) is None:
            raise Refusal(400, f"The body has no {key!r}. {usage}.")
    if any(value is not None and key not in (*required, *optional) for key, value in body.items()):
        raise Refusal(400, f"The body has a key that is not known. {usage}.")


def _value(body: Body, key: str, kind: type) -> Any:
    value = body.get(key)
    if value is not None and type(value) is not kind:
        raise Refusal(400, f"{key!r} must be {_JSON_TYPES[kind]}.")
    return value


def _then(query: Query, respond: Callable[[Any], Body]) -> Query:
    return query._replace(finish=lambda scores: respond(query.finish(scores)))


def _embeds(model: HostModel) -> bool:
    return "embed" in model.output.methods


def _check_written_tokens(query: Query) -> None:
    if query.requests is None:
        return
    for request in query.requests:
        if (request.options.beam or 1) * (request.options.max_tokens or 0) > WRITTEN_TOKENS:
            raise Refusal(413, f"beam times max_tokens may be {WRITTEN_TOKENS:,} at most. Lower one of them.")


def _predict(model: HostModel, body: Body) -> Call:
    optional: tuple[str, ...] = ()
    if "generate" in model.output.methods:
        optional = _GENERATING
    elif "embed" in model.output.methods:
        optional = ("prompt",)
    _check_keys(body, ("inputs",), optional)
    inputs = _value(body, "inputs", list)
    prompt = _value(body, "prompt", str)
    options = {key: body[key] for key in _GENERATING if body.get(key) is not None}

    def prepare() -> Query:
        asked = model.with_generation(**options) if options else model
        query = asked.records_query(read_examples(model, inputs), prompt=prompt)
        if options.keys() & {"beam", "max_tokens"}:
            _check_written_tokens(query)
        return _then(query, lambda records: {"outputs": records})

    return Call(len(inputs), prepare)


def _texts_to_embed(body: Body) -> list[str]:
    texts = body["input"]
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
        return texts
    message = "'input' must be a string or a list of strings."
    if isinstance(texts, list) and isinstance(texts[0], int | list):
        message += (
            " The ids of another tokenizer mean nothing to this model; LangChain sends texts with "
            "check_embedding_ctx_length=False."
        )
    raise Refusal(400, message)


def _embeddings(model: HostModel, body: Body) -> Call:
    """As OpenAI's API has it. `model` may be any name, and `prompt` is an addition."""
    _check_keys(body, ("input",), ("model", "encoding_format", "dimensions", "user", "prompt"))
    texts = _texts_to_embed(body)
    prompt = _value(body, "prompt", str)
    name = _value(body, "model", str) or "fnets"
    dimensions = _value(body, "dimensions", int)
    encoding = _value(body, "encoding_format", str)
    if encoding not in (None, "float", "base64"):
        raise Refusal(400, "'encoding_format' must be 'float' or 'base64'.")

    def item(index: int, record: dict[str, Any]) -> dict[str, Any]:
        vector = record["embedding"]
        if dimensions not in (None, len(vector)):
            raise Refusal(400, f"This model's vectors have {len(vector)} dimensions. Leave 'dimensions' out.")
        if encoding == "base64":
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        return {"object": "embedding", "index": index, **record, "embedding": vector}

    def prepare() -> Query:
        query = model.records_query(texts, prompt=prompt)
        tokens = int(example_sizes(query.encoded).sum())

        def respond(records: list[dict[str, Any]]) -> Body:
            return {
                "object": "list",
                "data": [item(index, record) for index, record in enumerate(records)],
                "model": name,
                "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
            }

        return _then(query, respond)

    return Call(len(texts), prepare)


def _rerank(model: HostModel, body: Body) -> Call:
    """In the form that Cohere's and Jina's APIs share. `label` is that of `Model.rank`."""
    _check_keys(body, ("query", "documents"), ("top_n", "return_documents", "label", "model"))
    text = _value(body, "query", str)
    documents = _value(body, "documents", list)
    top = _value(body, "top_n", int)
    label = _value(body, "label", str)
    returns_documents = _value(body, "return_documents", bool)
    if not all(isinstance(document, str) for document in documents):
        raise Refusal(400, "'documents' must be a list of strings.")
    if top is not None and top < 1:
        raise Refusal(400, "'top_n' must be at least 1.")

    def prepare() -> Query:
        query = ranking_query(model, text, documents, top, label)

        def respond(ranked: list[Any]) -> Body:
            cut = set(marked_examples(query.marks, IS_CUT))
            is_query_cut = len(documents) in cut
            results = []
            for index, score, document in ranked:
                result = {"index": index, "relevance_score": score, IS_CUT: is_query_cut or index in cut}
                if returns_documents:
                    result["document"] = {"text": document}
                results.append(result)
            return {"results": results}

        return _then(query, respond)

    return Call(len(documents), prepare)


def endpoints_of(model: HostModel) -> dict[str, Endpoint]:
    """The endpoints that this model answers, by path."""
    endpoints: dict[str, Endpoint] = {"/predict": _predict}
    if _embeds(model):
        endpoints["/v1/embeddings"] = _embeddings
    if can_rank(model):
        endpoints["/rerank"] = _rerank
    return endpoints
