"""The commands and their flags."""

import argparse
from typing import Any

from fnets._commands import PREDICT_SUMMARY, SERVE_SUMMARY, Parser, add_predicting, add_reading, add_serving
from fnets._version import __version__
from fnets.runtime import PROCESSORS

MODELS = {
    name.lower(): name
    for name in ("Ngram", "BOW", "CNN", "LSTM", "GRU", "Attention", "Tagger", "TCN", "Tabular", "Seq2Seq")
}


def _add_unknown_labels(parser: argparse.ArgumentParser) -> None:
    meaning = "how to treat a test label that training never saw: as an error (default), or as a wrong answer"
    parser.add_argument("--unknown-labels", choices=["error", "wrong"], default="error", help=meaning)


def _add_encoder(parser: Any, more: str = "") -> None:
    parser.add_argument("--revision", metavar="NAME", help="the commit, tag or branch to download")
    parser.add_argument(
        "--max-length", metavar="N", type=int, help=f"the most tokens to read at once (default: the model's){more}"
    )


def _add_threshold(parser: argparse.ArgumentParser, *, fitted: bool) -> Any:
    group = parser.add_argument_group("decisions")
    meaning = "the probability above which a label is given"
    if fitted:
        meaning += ", or a goal to fit the threshold for: f1, precision=P or recall=R"
    meaning += "; repeat it as LABEL:VALUE for several labels"
    group.add_argument("--threshold", metavar="[LABEL:]VALUE", action="append", help=meaning)
    if fitted:
        group.add_argument("--per-label", action="store_true", help="fit the goal for each label on its own")
    group.add_argument(
        "--min-confidence", metavar="P", type=float, help="give a label only if its probability is above P"
    )
    return group


def _add_span_confidence(group: Any) -> None:
    group.add_argument("--span-confidence", action="store_true", help="add a confidence to each span of a tagger")


def _add_generation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("generating text (defaults: the model's own options)")
    group.add_argument("--max-tokens", metavar="N", type=int, help="the most tokens in an answer")
    group.add_argument("--beam", metavar="N", type=int, help="use beam search with N hypotheses")
    group.add_argument("--temperature", metavar="F", type=float, help="sample at this temperature; 0 never samples")
    group.add_argument("--top-k", metavar="N", type=int, help="sample among the N likeliest tokens")
    group.add_argument(
        "--top-p", metavar="P", type=float, help="sample among the likeliest tokens whose probabilities add up to P"
    )
    group.add_argument(
        "--stop",
        metavar="TEXT",
        action="append",
        help="end an answer before this text, such as $'\\n' in bash for a line break; repeatable",
    )
    group.add_argument("--seed", metavar="N", type=int, help="the seed for sampling (default: random)")
    group.add_argument(
        "--repetition-penalty", metavar="F", type=float, help="above 1, a token that has occurred becomes less likely"
    )
    _add_special_tokens(group)


def _add_special_tokens(group: Any) -> None:
    meaning = "let a language model read a spelling such as <extra_id_0> as that special token"
    group.add_argument("--special-tokens", action="store_true", default=None, help=meaning)


def _add_files(parser: Parser, meaning: str) -> None:
    parser.takes_parallel_files = True
    parser.add_argument("file", metavar="FILE", nargs="*", help=meaning)


def _add_train(train: Parser) -> None:
    _add_files(train, "labelled examples: a table, fastText or CoNLL lines, a folder, or two files of parallel texts")
    train.add_argument("-o", "--output", metavar="MODEL", required=True, help="the artifact to write")
    kinds = (
        f"{', '.join(MODELS)}, or a pretrained model's hub name or folder (default: chosen by the inputs and the task)"
    )
    model = train.add_mutually_exclusive_group()
    model.add_argument("--model", metavar="NAME", help=kinds)
    model.add_argument("--start-from", metavar="MODEL", help="an artifact of a built-in model, to train further")
    train.add_argument(
        "--task",
        metavar="NAME",
        help="classify, multilabel, tag, regress, generate, transcribe or match (default: chosen by the labels)",
    )
    train.add_argument(
        "--input",
        metavar="COLUMN[:KIND]",
        action="append",
        help="a column to use as a separate input, and its kind: text, characters, words, ids, vectors, number, date "
        "or category; repeatable, and 'all' stands for every other column",
    )
    train.add_argument("--weight", metavar="COLUMN", help="the column that says how much each example counts")
    train.add_argument("--test", metavar="FILE", nargs="+", help="examples to score the trained model on")
    valid = train.add_mutually_exclusive_group()
    valid.add_argument("--valid", metavar="FILE", nargs="+", help="validation examples, which choose the best epoch")
    valid.add_argument("--valid-fraction", metavar="F", type=float, help="the share of FILE to hold out for validation")
    train.add_argument("--json", action="store_true", help="print one JSON object")
    _add_unknown_labels(train)
    add_reading(train)
    _add_span_confidence(_add_threshold(train, fitted=True))

    group = train.add_argument_group("training, with defaults that depend on the model")
    group.add_argument("--epochs", metavar="N", type=int, help="passes over the examples")
    group.add_argument("--batch-size", metavar="N", type=int, help="examples in a batch, over all devices")
    group.add_argument("--batch-tokens", metavar="N", type=int, help="fill each batch up to N tokens instead")
    group.add_argument("--accumulate", metavar="N", type=int, help="add up the gradients of N batches for each update")
    group.add_argument("--learning-rate", metavar="F", type=float)
    group.add_argument("--schedule", choices=("constant", "linear", "cosine"), help="how the learning rate falls")
    group.add_argument(
        "--warmup", metavar="F", type=float, help="the share of the steps over which the learning rate first rises"
    )
    group.add_argument("--clip", metavar="F", type=float, help="clip the norm of the gradients to F")
    group.add_argument("--dropout", metavar="F", type=float, help="the dropout rate")
    group.add_argument(
        "--frozen", metavar="NAME", action="append", help="a parameter or layer not to train; repeatable"
    )
    group.add_argument("--patience", metavar="N", type=int, help="stop after N epochs without a better score")
    group.add_argument("--class-weights", choices=("balanced",), help="let rare labels count as much as common ones")
    group.add_argument("--mixed-precision", action="store_true", default=None, help="compute in bfloat16")
    group.add_argument(
        "--vocab-size",
        metavar="N",
        type=int,
        help="the most ids in the vocabulary; for inputs that are ids, the rows of the embedding",
    )
    group.add_argument(
        "--min-count",
        metavar="N",
        type=int,
        help="learn only the words, n-grams and categories that at least N examples have (default: 2; 1 keeps all)",
    )
    group.add_argument("--tokenizer", metavar="FILE", help="a tokenizer.json, or a vocabulary with one word per line")
    group.add_argument("--vectors", metavar="FILE", help="word vectors in the GloVe or word2vec text format")
    group.add_argument("--seed", metavar="N", type=int, default=0, help="the random seed (default: %(default)s)")
    group.add_argument(
        "--checkpoints", metavar="DIR", help="save checkpoints in DIR; the same command then resumes the run"
    )
    group.add_argument(
        "--checkpoint-seconds",
        metavar="F",
        type=float,
        default=60.0,
        help="the time between checkpoints (default: %(default)s)",
    )

    group = train.add_argument_group("a pretrained encoder or language model")
    group.add_argument("--lora", metavar="RANK", type=int, help="train only adapters of this rank, such as 8")
    _add_special_tokens(group)
    group.add_argument(
        "--head-only", action="store_true", default=None, help="train only the head, and not the encoder"
    )
    exportable = "train the head that Transformers has, so that its own classes can load the model"
    group.add_argument("--transformers-head", action="store_true", default=None, help=exportable)
    _add_encoder(group, "; for seq2seq, the most tokens to write (default: twice the longest target's)")

    group = train.add_argument_group("seq2seq")
    group.add_argument(
        "--architecture",
        choices=("lstm", "transformer"),
        help="the kind of net (default: chosen by the size of the data)",
    )
    group.add_argument("--beam", metavar="N", type=int, help="hypotheses that the search keeps (default: 5)")
    group.add_argument("--n-best", metavar="N", type=int, help="answers that predict --json gives (default: 1)")

    group = train.add_argument_group("devices")
    group.add_argument(
        "--devices",
        metavar="N",
        type=int,
        help="how many devices to use, over all processes (default: whatever is fastest)",
    )
    group.add_argument("--platform", metavar="NAME", help="cpu, gpu or tpu")
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="train in several processes, of which process 0 listens at this address",
    )
    group.add_argument("--processes", metavar="N", type=int, help="how many processes take part")
    group.add_argument("--process-id", metavar="I", type=int, help="this process's number, from 0")


def make_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="fnets", description="Train models on labelled examples, and run the artifacts that result.")
    parser.add_argument("--version", action="version", version=f"fnets {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, summary: str, *, takes_model: bool = True) -> Parser:
        sub = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if takes_model:
            sub.add_argument("model", metavar="MODEL", help="an artifact")
        return sub

    _add_train(command("train", "train a model and save it as one artifact", takes_model=False))

    evaluate = command("evaluate", "score an artifact on labelled examples")
    _add_files(evaluate, "a file of labelled examples, or a file of sources followed by files of references")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    _add_unknown_labels(evaluate)
    add_reading(evaluate)
    _add_threshold(evaluate, fitted=False)
    _add_generation(evaluate)

    decide = command("decide", "save an artifact again with other thresholds or generation options")
    decide.add_argument(
        "file", metavar="FILE", nargs="?", help="labelled examples on which to fit the goal of --threshold"
    )
    decide.add_argument("-o", "--output", metavar="MODEL", required=True, help="the artifact to write")
    add_reading(decide)
    _add_span_confidence(_add_threshold(decide, fitted=True))
    _add_generation(decide)

    predict = command("predict", PREDICT_SUMMARY)
    add_predicting(predict)
    decisions = _add_threshold(predict, fitted=False)
    decisions.add_argument("--top", metavar="K", type=int, help="list the K likeliest labels, whatever the thresholds")
    _add_span_confidence(decisions)
    _add_generation(predict)

    serve = command("serve", SERVE_SUMMARY)
    add_serving(serve, limits_tokens=True)
    _add_span_confidence(_add_threshold(serve, fitted=False))

    bundle = command("bundle", "write a folder that predicts and serves without JAX")
    bundle.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write")
    longest = "the most tokens in a sequence, or words for a tagger (default: %(default)s)"
    bundle.add_argument("--max-tokens", metavar="N", type=int, default=4096, help=longest)
    oldest = "the oldest processor to run on (default on x86-64: v3, which has AVX2)"
    bundle.add_argument("--cpu", choices=list(PROCESSORS), help=oldest)

    folder = command("transformers", "write a pretrained model as a folder for Transformers or Sentence Transformers")
    folder.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write")
    without = "leave out the model's thresholds and minimum confidence, which those libraries cannot apply"
    folder.add_argument("--drop-thresholds", action="store_true", help=without)

    inspect = command("inspect", "show an artifact's signature, labels, sizes, scores and versions")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")

    plain = command("stablehlo", "write an artifact out as plain StableHLO, for a compiler other than JAX's")
    plain.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write")
    plain.add_argument(
        "--capacity", metavar="N", type=int, help="fix the number of tokens in one call at N, as IREE needs"
    )
    plain.add_argument(
        "--batch-size", metavar="N", type=int, help="with --capacity, the number of examples in one call (default: 1)"
    )
    plain.add_argument(
        "--platform", choices=("cpu", "gpu"), default="cpu", help="the platform whose program to write (default: cpu)"
    )

    pretrained = command(
        "pretrained",
        "save a pretrained classifier, reranker, tagger, encoder or language model as it is",
        takes_model=False,
    )
    pretrained.add_argument(
        "name", metavar="NAME", help="the hub name or folder of a model such as BERT, RoBERTa, GPT-2, Llama or T5"
    )
    pretrained.add_argument("-o", "--output", metavar="MODEL", required=True, help="the artifact to write")
    pairs = "whether the model reads pairs of texts (default: as the model's files say)"
    pretrained.add_argument("--pairs", action=argparse.BooleanOptionalAction, help=pairs)
    _add_encoder(pretrained)

    command("demo", "train, evaluate, export and predict on a small synthetic sample", takes_model=False)
    return parser
