"""Translating what Transformers saves into a `LanguageModel`'s fields and parameters, its input and its options."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fnets.models._language.architecture import Architecture
from fnets.models._language.families import known_families
from fnets.models._language.generation_config import read_generation, token_ids
from fnets.models._language.tokenizer import as_its_class_runs_it, tidies_spaces
from fnets.models._language.weights import OUTPUT, read_weights
from fnets.models._pretrained import ACTIVATION_BY_NAME, Config, Repository, SentenceSettings, Tensors, TokenizerFiles
from fnets.runtime import LanguageInput, PathLike, show

_CONFIG = "config.json"
_GENERATION = "generation_config.json"


def is_language_model(source: PathLike, revision: str | None = None) -> bool:
    """Whether a hub name or a folder has one of the architectures of a `LanguageModel`."""
    return str(Repository(source, revision).json(_CONFIG).get("model_type")) in known_families()


def _start_id(config: Config, net: Architecture) -> int | None:
    """The token that begins the decoder's ids. A model with an encoder must have such a token."""
    ids: tuple[int, ...] = ()
    if net.encoder_depth:
        ids = token_ids(config, "decoder_start_token_id", net.vocab_size)
    ids += token_ids(config, "bos_token_id", net.vocab_size)
    if ids:
        return ids[0]
    if net.encoder_depth:
        raise KeyError("decoder_start_token_id")
    return None


class LanguageFiles:
    """A pretrained language model whose architecture is supported."""

    def __init__(self, source: PathLike, revision: str | None = None) -> None:
        files = Repository(source, revision)
        self._files = files
        self.source = files.source
        self.commit = files.commit
        config = files.config()
        self._config = config
        kind = str(config.get("model_type"))
        if kind not in known_families():
            raise ValueError(
                f"{files.name} has the architecture {show(kind)}, but a LanguageModel is one of "
                f"{', '.join(sorted(known_families()))}. For an encoder such as BERT, use Encoder.from_pretrained."
            )
        self._family = known_families()[kind]
        with self._reading(_CONFIG):
            classes = config.get("architectures") or [self._family.class_name]
            if not any(name == self._family.class_name or "LMHead" in name for name in classes):
                raise NotImplementedError(f"the class {show(classes[0])} in place of {self._family.class_name}")
            for key in ("quantization_config", "auto_map", "transformers_weights"):
                if config.get(key):
                    raise NotImplementedError(f"the setting '{key}'")
            if config.get("is_causal") is False:
                raise NotImplementedError("the setting 'is_causal'")
        files.check_sizes(config, self._family.sizes.values())

    @contextlib.contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        try:
            yield
        except NotImplementedError as error:
            raise ValueError(
                f"{self._files.name} has {error} in its {file}, which fnets cannot apply. Choose another model or, if "
                "its results may change, take that out of a copy of its folder."
            ) from None
        except KeyError as error:
            raise ValueError(f"The {file} of {self._files.name} lacks {error}. Fetch it again.") from None

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self._files.weight_files(), self._files.name, self._family.prefix)

    def _has_own_output(self, shape: tuple[int, int]) -> bool:
        """Transformers does not tie two tables that are both stored, and differ."""
        output, words = (self._family.stored_as(name, 0, gated=False)[0].name for name in (OUTPUT, "words.w"))
        if output not in self._tensors:
            return False
        return not np.array_equal(self._tensors.read(output, shape), self._tensors.read(words, shape))

    def fields(self) -> dict[str, Any]:
        fields = {field: self._config[key] for field, key in self._family.sizes.items()}
        with self._reading(_CONFIG):
            fields |= self._family.fields(self._config)
            if str(fields["activation"]) not in ACTIVATION_BY_NAME:
                raise NotImplementedError(f"the activation {show(fields['activation'])}")
        fields["activation"] = ACTIVATION_BY_NAME[fields["activation"]]
        fields["tied"] = bool(fields["tied"]) and not self._has_own_output((fields["vocab_size"], fields["width"]))
        return fields | {"model_type": self._config["model_type"]}

    def weights(self, net: Architecture) -> Any:
        return read_weights(net, self._family, self._tensors)

    def _chat_template(self, settings: dict[str, Any]) -> str | None:
        path = self._files.find("chat_template.jinja")
        if path is not None:
            return path.read_text("utf-8")
        template = settings.get("chat_template")
        if isinstance(template, list):  # Several, each with a name.
            return next((own["template"] for own in template if own["name"] == "default"), None)
        return template

    def task_arguments(self, net: Architecture) -> dict[str, Any]:
        """The arguments of `LanguageOutput`. Without a generation_config.json, the config.json has its settings."""
        tokens = TokenizerFiles(self._files, self._config, {}, SentenceSettings(self._files, None), None)
        tokenizer = as_its_class_runs_it(tokens.tokenizer, tokens.settings)
        self._files.check_vocabulary(tokenizer.vocab_size, net.vocab_size)
        before, after = tokens.around_a_text()
        own = self._files.json(_GENERATION)
        config = own or self._config
        file = _GENERATION if own else _CONFIG
        with self._reading(file):
            generation = read_generation(config, net.vocab_size)
            end_ids = token_ids(config, "eos_token_id", net.vocab_size)
            start_id = _start_id(config, net)
        named = tokens.named_tokens()

        def is_not_the_eos_token(id: int) -> bool:
            return tokenizer.vocabulary[id : id + 1] != [named.get("eos_token")]

        input = LanguageInput(
            tokenizer,
            size=net.vocab_size,
            context=net.context,
            before=before,
            after=after,
            start_id=start_id,
            end_ids=sorted(end_ids, key=is_not_the_eos_token),
            has_encoder=net.encoder_depth > 0,
            chat_template=self._chat_template(tokens.settings),
            named_tokens=named,
            special_tokens=net.special_tokens,
        )
        return {
            "input": input,
            "generation": generation.to_json(),
            "tidies_spaces": tidies_spaces(tokenizer, tokens.settings),
        }
