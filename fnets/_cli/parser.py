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
    meaning = "what a test label is that training never saw: an error (default), or a wrong answer"
    parser.add_argument("--unknown-labels", choices=["error", "wrong"], default="error", help=meaning)


def _add_encoder(parser: Any, more: str = "") -> None:
    parser.add_argument("--revision", metavar="NAME", help="the commit, tag or branch to download")
    parser.add_argument(
        "--max-length", metavar="N", type=int, help=f"tokens to read at once (default: the model's){more}"
    )


def _add_threshold(parser: argparse.ArgumentParser, *, fitted: bool) -> Any:
    group = parser.add_argument_group("decisions")
    if fitted:
        goals = ", or a goal to fit it for: f1, precision=P or recall=R"
    else:
        goals = ""
    meaning = f"the probability above which a label is given{goals}; repeat it with a LABEL each"
    group.add_argument("--threshold", metavar="[LABEL:]VALUE", action="append", help=meaning)
    if fitted:
        group.add_argument("--per-label", action="store_true", help="fit the goal for each label on its own")
    group.add_argument("--min-confidence", metavar="P", type=float, help="give no answer unless one is likelier")
    return group


def _add_span_confidence(group: Any) -> None:
    group.add_argument("--span-confidence", action="store_true", help="a tagger's spans get a confidence")


def _add_generation(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a model that generates, whose own options are the defaults")
    group.add_argument("--max-tokens", metavar="N", type=int, help="the most tokens in an answer")
    group.add_argument("--beam", metavar="N", type=int, help="search with so many hypotheses")
    group.add_argument("--temperature", metavar="F", type=float, help="sample at this temperature; 0 never samples")
    group.add_argument("--top-k", metavar="N", type=int, help="sample among so many of the likeliest tokens")
    group.add_argument("--top-p", metavar="P", type=float, help="sample among the likeliest tokens that add up to P")
    group.add_argument("--stop", metavar="TEXT", action="append", help="end an answer before this; repeatable")
    group.add_argument("--seed", metavar="N", type=int, help="for sampling (default: a new one)")
    group.add_argument("--repetition-penalty", metavar="F", type=float, help="above 1, tokens recur less")
    _add_special_tokens(group)


def _add_special_tokens(group: Any) -> None:
    meaning = "a language model reads a spelling such as <extra_id_0> as that special token"
    group.add_argument("--special-tokens", action="store_true", default=None, help=meaning)


def _add_files(parser: Parser, meaning: str) -> None:
    parser.takes_parallel_files = True
    parser.add_argument("file", metavar="FILE", nargs="*", help=meaning)


def _add_train(train: Parser) -> None:
    _add_files(train, "labelled examples: a table, fastText or CoNLL lines, a folder, or two files of parallel texts")
    train.add_argument("-o", "--output", metavar="MODEL", required=True, help="the artifact to write")
    kinds = f"{', '.join(MODELS)}, or a pretrained model's hub name or folder (default: by the inputs and task)"
    model = train.add_mutually_exclusive_group()
    model.add_argument("--model", metavar="NAME", help=kinds)
    model.add_argument("--start-from", metavar="MODEL", help="or an artifact of a built-in model, to train further")
    train.add_argument(
        "--task",
        metavar="NAME",
        help="classify, multilabel, tag, regress, generate, transcribe or match (default: by the labels' form)",
    )
    columns = "a column to keep apart, and its kind: text, characters, words, ids, vectors, number, date or category"
    train.add_argument(
        "--input",
        metavar="COLUMN[:KIND]",
        action="append",
        help=f"{columns}; repeatable, and 'all' stands for every other column",
    )
    train.add_argument("--weight", metavar="COLUMN", help="the column that says how much each example counts")
    train.add_argument("--test", metavar="FILE", nargs="+", help="examples to score the trained model on")
    valid = train.add_mutually_exclusive_group()
    valid.add_argument("--valid", metavar="FILE", nargs="+", help="examples that choose the best epoch")
    valid.add_argument("--valid-fraction", metavar="F", type=float, help="or the share of FILE to hold out for that")
    train.add_argument("--json", action="store_true", help="print one JSON object")
    _add_unknown_labels(train)
    add_reading(train)
    _add_span_confidence(_add_threshold(train, fitted=True))

    group = train.add_argument_group("training, with defaults that depend on the model")
    group.add_argument("--epochs", metavar="N", type=int)
    group.add_argument("--batch-size", metavar="N", type=int, help="examples in a batch, over all devices")
    group.add_argument("--batch-tokens", metavar="N", type=int, help="or fill each batch up to so many tokens")
    group.add_argument("--accumulate", metavar="N", type=int, help="batches that make one update")
    group.add_argument("--learning-rate", metavar="F", type=float)
    group.add_argument("--schedule", choices=("constant", "linear", "cosine"), help="how the learning rate falls")
    group.add_argument("--warmup", metavar="F", type=float, help="the share of the steps over which it first rises")
    group.add_argument("--clip", metavar="F", type=float, help="the greatest norm of the gradients")
    group.add_argument("--dropout", metavar="F", type=float)
    group.add_argument("--frozen", metavar="NAME", action="append", help="a parameter or layer to leave; repeatable")
    group.add_argument("--patience", metavar="N", type=int, help="stop after N epochs without a better score")
    group.add_argument("--class-weights", choices=("balanced",), help="let rare labels count as much as common ones")
    group.add_argument("--mixed-precision", action="store_true", default=None, help="compute in bfloat16")
    group.add_argument(
        "--vocab-size", metavar="N", type=int, help="the most words to learn; with ids, the table's rows"
    )
    group.add_argument(
        "--min-count",
        metavar="N",
        type=int,
        help="the training examples that a word, an n-gram or a category must occur in; 2 by default, and 1 keeps all",
    )
    group.add_argument("--tokenizer", metavar="FILE", help="a tokenizer.json, or a vocabulary with a word a line")
    group.add_argument("--vectors", metavar="FILE", help="word vectors in the GloVe or word2vec text format")
    group.add_argument("--seed", metavar="N", type=int, default=0)
    group.add_argument("--checkpoints", metavar="DIR", help="save the run there; the same command resumes it")
    group.add_argument("--checkpoint-seconds", metavar="F", type=float, default=60.0, help="(default: %(default)s)")

    group = train.add_argument_group("a pretrained encoder or language model")
    group.add_argument("--lora", metavar="RANK", type=int, help="train only adapters of this rank, such as 8")
    _add_special_tokens(group)
    group.add_argument("--head-only", action="store_true", default=None, help="leave the encoder's weights as they are")
    exportable = "train the head that Transformers has, so that its own classes can load the model"
    group.add_argument("--transformers-head", action="store_true", default=None, help=exportable)
    _add_encoder(group, "; for seq2seq, the most to write (default: twice the longest target's)")

    group = train.add_argument_group("seq2seq")
    group.add_argument("--architecture", choices=("lstm", "transformer"), help="(default: by the size of the data)")
    group.add_argument("--beam", metavar="N", type=int, help="hypotheses that the search keeps (default: 5)")
    group.add_argument("--n-best", metavar="N", type=int, help="answers that predict --json gives (default: 1)")

    group = train.add_argument_group("devices")
    group.add_argument("--devices", metavar="N", type=int, help="over all processes (default: whatever is fastest)")
    group.add_argument("--platform", metavar="NAME", help="cpu, gpu or tpu")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="train in several processes; process 0 listens there")
    group.add_argument("--processes", metavar="N", type=int)
    group.add_argument("--process-id", metavar="I", type=int, help="from 0")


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
    _add_files(evaluate, "a file of examples; or one of sources, and one or more of their references")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    _add_unknown_labels(evaluate)
    add_reading(evaluate)
    _add_threshold(evaluate, fitted=False)
    _add_generation(evaluate)

    decide = command("decide", "save an artifact again with other thresholds or options of generating")
    decide.add_argument("file", metavar="FILE", nargs="?", help="labelled examples to fit a goal on")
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
    without = "leave out the model's thresholds and least confidence, which those libraries cannot apply"
    folder.add_argument("--drop-thresholds", action="store_true", help=without)

    inspect = command("inspect", "show an artifact's signature, labels, sizes, scores and versions")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")

    plain = command("stablehlo", "write an artifact out as plain StableHLO, for a compiler other than JAX's")
    plain.add_argument("-o", "--output", metavar="DIR", required=True, help="the folder to write")
    plain.add_argument("--capacity", metavar="N", type=int, help="fix the tokens of one call at N, as IREE needs")
    plain.add_argument(
        "--batch-size", metavar="N", type=int, help="with --capacity, the texts of one call (default: 1)"
    )
    plain.add_argument("--platform", choices=("cpu", "gpu"), default="cpu", help="whose program (default: cpu)")

    pretrained = command(
        "pretrained",
        "save a pretrained classifier, reranker, tagger, encoder or language model as it is",
        takes_model=False,
    )
    pretrained.add_argument(
        "name", metavar="NAME", help="the hub name or folder of a model such as BERT, RoBERTa, GPT-2, Llama or T5"
    )
    pretrained.add_argument("-o", "--output", metavar="MODEL", required=True, help="the artifact to write")
    pairs = "whether its head reads pairs of texts (default: as its files tell)"
    pretrained.add_argument("--pairs", action=argparse.BooleanOptionalAction, help=pairs)
    _add_encoder(pretrained)

    command("demo", "train, evaluate, export and predict on a small synthetic sample", takes_model=False)
    return parser
