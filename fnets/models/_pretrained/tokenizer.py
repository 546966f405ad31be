"""Translating the files of a pretrained tokenizer into a `Tokenizer`, and into the tokens that go around a text."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fnets.models._pretrained.families import Config
from fnets.models._pretrained.hub import Repository
from fnets.models._pretrained.sentence_transformers import SentenceSettings
from fnets.models._pretrained.tokenizer_json import (
    Definition,
    Template,
    byte_level_steps,
    normalizer_steps,
    read_template,
)
from fnets.runtime import Tokenizer, open_lines, parse_tokenizer, show, word_piece

WordHead = Literal["new", "published"]

# For each option of a BertNormalizer, its key in tokenizer_config.json and its default.
_NORMALIZING = {
    "lowercase": ("do_lower_case", True),
    "handle_chinese_chars": ("tokenize_chinese_chars", True),
    "strip_accents": ("strip_accents", None),
}
_BERT_TOKENIZER = re.compile(r"(\w*Bert|Electra|MPNet)Tokenizer(Fast|Legacy)?")
_PLAIN_TOKENIZERS = ("PreTrainedTokenizerFast", "TokenizersBackend")  # They run a tokenizer.json as it is.


class TokenizerFiles:
    """A model's tokenizer.

    Args:
        special: the token for each role, where the files name none.
        words: the head, if it tags. Each word then comes alone, and a tokenizer that splits bytes must put its space
            back. Transformers' plain class never does, so a published head has learned without.
        prompt_ids: the ids that its template puts between [CLS] and a text.
    """

    def __init__(
        self,
        files: Repository,
        config: Config,
        special: Mapping[str, str],
        sentence: SentenceSettings,
        words: WordHead | None,
        prompt_ids: Sequence[int] = (),
    ) -> None:
        self._files = files
        self._config = config
        self._special = special
        self._sentence = sentence
        self._words = words
        self._prompt_ids = tuple(prompt_ids)

    def id_of(self, role: str) -> int:
        token = _content(self.settings[f"{role}_token"])
        if token not in self.tokenizer.vocabulary:
            raise ValueError(
                f"The tokenizer of {self._files.name} lacks {show(token)}. Put the model's own tokenizer beside it."
            )
        return self.tokenizer.vocabulary.index(token)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The settings of tokenizer_config.json, with what the other files add or override."""
        given = self._files.json("tokenizer_config.json")
        given["tokenizer_class"] = str(given.get("tokenizer_class") or self._config.get("tokenizer_class") or "")
        if "added_tokens_decoder" not in given:  # Which replaces the older files.
            given |= self._files.json("special_tokens_map.json")
        given |= self._sentence.tokenizer_overrides
        return given | {f"{role}_token": given.get(f"{role}_token") or token for role, token in self._special.items()}

    @functools.cached_property
    def _definition(self) -> Definition:
        """The tokenizer.json as it was saved, or what the files of an older tokenizer stand for."""
        given = self.settings
        kind = self.settings["tokenizer_class"]
        if "Japanese" in kind:
            raise self._files.unsupported("a tokenizer that needs MeCab")
        if kind.endswith("Legacy") and (given.get("never_split") or not given.get("do_basic_tokenize", True)):
            raise self._files.unsupported(f"never_split or do_basic_tokenize for a {kind} in its tokenizer_config.json")
        definition = self._files.json("tokenizer.json")
        if definition:
            return definition
        path = self._files.find("vocab.txt")
        if path is None:
            return self._from_merges(kind)
        if kind and not _BERT_TOKENIZER.fullmatch(kind):
            raise self._files.unsupported(f"the tokenizer_class {show(kind)} without a tokenizer.json")
        with open_lines(path) as lines:
            definition = word_piece([line.rstrip("\r\n") for line in lines], lowercase=True)
        definition["model"]["unk_token"] = _content(given["unk_token"])
        return definition

    def _from_merges(self, kind: str) -> Definition:
        """The tokenizer of RoBERTa and GPT-2, which splits bytes."""
        vocabulary = self._files.json("vocab.json")
        path = self._files.find("merges.txt") if vocabulary else None
        if path is None:
            raise FileNotFoundError(
                f"{self._files.name} has neither a tokenizer.json nor a vocab.txt, nor a vocab.json with a merges.txt. "
                "Load the model's tokenizer in Transformers, and save it beside the model."
            )
        if kind and not kind.startswith(("RobertaTokenizer", "GPT2Tokenizer")):
            raise self._files.unsupported(f"the tokenizer_class {show(kind)} without a tokenizer.json")
        with open_lines(path) as lines:
            merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
        split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
        return {"version": "1.0", "added_tokens": [], "pre_tokenizer": split, "decoder": split, "model": model}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, with the settings of all the other files written into its definition."""
        saved = self._parse(self._definition)
        definition = json.loads(saved.to_json())
        given = self.settings
        kind = given["tokenizer_class"]
        steps = normalizer_steps(definition)
        for step in steps:
            if step.get("type") == "BertNormalizer" and kind not in _PLAIN_TOKENIZERS:
                for option, (key, default) in _NORMALIZING.items():
                    fallback = default if _BERT_TOKENIZER.fullmatch(kind) else step.get(option)
                    step[option] = given.get(key, fallback)
        if self._sentence.lowercase and {"type": "Lowercase"} not in steps:
            definition["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Lowercase"}, *steps]}
        for step in byte_level_steps(definition):
            if self._words == "new" or kind not in _PLAIN_TOKENIZERS:
                step["add_prefix_space"] = bool(self._words or given.get("add_prefix_space", step["add_prefix_space"]))
        definition["added_tokens"] = self._added_tokens(definition.get("added_tokens") or [], saved.vocabulary)
        if definition == json.loads(saved.to_json()):
            tokenizer = saved
        else:
            tokenizer = self._parse(definition)
        for token in definition["added_tokens"]:  # The library numbers them itself, without gaps.
            if tokenizer.vocabulary[token["id"] : token["id"] + 1] != [token["content"]]:
                raise ValueError(
                    f"The tokenizer files of {self._files.name} disagree on the id of {show(token['content'])}. "
                    "Load the tokenizer in Transformers and save it again."
                )
        return tokenizer

    def _parse(self, definition: Definition) -> Tokenizer:
        return parse_tokenizer(json.dumps(definition), f"The tokenizer of {self._files.name}")

    def _added_tokens(self, saved: list[dict[str, Any]], vocabulary: list[str]) -> list[dict[str, Any]]:
        """The tokens that are found in a text before it is split. Those with no row in the embedding are left out."""
        given = self.settings
        named = [token for key, token in given.items() if key.endswith("_token") and isinstance(token, str | dict)]
        extra = given.get("extra_special_tokens") or given.get("additional_special_tokens") or []
        if isinstance(extra, dict):
            extra = extra.values()
        special = {_content(token): token for token in [*named, *extra]}
        ids = {token: vocabulary.index(token) for token in special if token in vocabulary}
        if "added_tokens_decoder" not in given and len(vocabulary) < self._config["vocab_size"]:
            ids |= self._files.json("added_tokens.json")
        tokens = {id: _added_token(id, special.get(token, token), token in special) for token, id in ids.items()}
        tokens |= {token["id"]: token for token in saved}
        for id, token in given.get("added_tokens_decoder", {}).items():
            if int(id) < self._config["vocab_size"]:
                tokens[int(id)] = tokens.get(int(id), {}) | _added_token(int(id), token, token.get("special", False))
        split = given.get("split_special_tokens")
        return [token for _, token in sorted(tokens.items()) if not (split and token["special"])]

    @functools.cached_property
    def _processor(self) -> Definition:
        return json.loads(self.tokenizer.to_json()).get("post_processor") or {}

    def named_tokens(self) -> dict[str, str]:
        """The special tokens by names such as "eos_token"."""
        named = {key: token for key, token in self.settings.items() if isinstance(token, str | dict)}
        return {key: _content(token) for key, token in named.items() if key.endswith("_token")}

    def around_a_text(self) -> tuple[list[int], list[int]]:
        """The ids that stand before a single text, and those after it."""
        template = [piece for piece, _ in read_template(self._processor, "single")] or ["A"]
        if not self._files.find("tokenizer.json") and self.settings.get("add_bos_token"):
            template.insert(0, self.id_of("bos"))
        text = template.index("A")
        return list(map(int, template[:text])), list(map(int, template[text + 1 :]))

    def _template_start(self) -> Template:
        return [(id, 0) for id in (self.id_of("cls"), *self._prompt_ids)]

    def reading(self, positions: int) -> dict[str, Any]:
        """The fields that say how much of a text the published model reads, and from which end."""
        given = self.settings
        usual = [*self._template_start(), ("A", 0), (self.id_of("sep"), 0)]
        needs_one = given["tokenizer_class"] in _PLAIN_TOKENIZERS
        if (self._processor or needs_one) and read_template(self._processor, "single") != usual:
            raise self._files.cannot_apply("a post_processor other than [CLS] text [SEP]", "tokenizer.json")
        limit = given.get("model_max_length") or given.get("max_len") or positions
        if not (isinstance(limit, int | float) and limit >= 3):
            raise ValueError(
                f"{self._files.name} has {show(limit)} as the max_seq_length in its sentence_bert_config.json or the "
                "model_max_length in its tokenizer_config.json. Make that a number from 3 up."
            )
        side = given.get("truncation_side") or (self._definition.get("truncation") or {}).get("direction", "right")
        return {
            "max_length": int(limit) if limit < positions else None,
            "truncation_side": str(side).lower(),
            "prompt_ids": self._prompt_ids,
        }

    def published_pair(self) -> tuple[int, bool]:
        """`pair`, as a published head gets it from Transformers, which may leave the token types out."""
        kind = self.settings["tokenizer_class"]
        if not kind and self._config["model_type"] in ("bert", "distilbert"):
            kind = "BertTokenizer"
        is_of_bert = bool(_BERT_TOKENIZER.fullmatch(kind)) and not kind.startswith("MPNet")
        if is_of_bert:  # That class has a template of its own, whatever the tokenizer.json says.
            separators = 1
            is_typed = True
        else:
            separators, is_typed = self.pair()
        names = self.settings.get("model_input_names")
        if names is not None:
            return separators, is_typed and "token_type_ids" in names
        return separators, is_of_bert and not kind.startswith("DistilBert")

    def pair(self) -> tuple[int, bool]:
        """How many separators stand between the texts of a pair, and whether the second has a token type of its own."""
        sep = self.id_of("sep")
        if not self._processor:  # The tokenizer's class decides, and its tokens tell which it is.
            if _content(self.settings["sep_token"]) != "</s>":
                return 1, True
            return 2, False
        for separators, second in itertools.product((1, 2), (0, 1)):
            usual = [*self._template_start(), ("A", 0), *[(sep, 0)] * separators, ("B", second), (sep, second)]
            if read_template(self._processor, "pair") == usual:
                return separators, bool(second)
        raise self._files.unsupported("a template for pairs other than [CLS] A [SEP] B [SEP] in its tokenizer.json")


def _content(token: str | dict[str, Any]) -> str:
    if isinstance(token, dict):
        return token["content"]
    return token


def _added_token(id: int, token: str | dict[str, Any], special: bool) -> dict[str, Any]:
    """An entry of a tokenizer.json's added_tokens."""
    options = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    if isinstance(token, dict):
        options = {key: token.get(key, default) for key, default in options.items()}
    return {"id": id, "content": _content(token), **options, "special": special}
