"""`prepare`: all that `fit` settles before it trains."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from fnets._core import fill_fields
from fnets._engine import choose_places, is_distributed
from fnets._examples import fingerprint, input_hashes, warn_of_overlap, without_guessed_kinds
from fnets.data import read_like
from fnets.fitting._examples import encode_split, split_examples, without_weightless
from fnets.fitting._loss import net_loss
from fnets.fitting._models import ThresholdOptions
from fnets.fitting._nets import check_module, default_module
from fnets.fitting._plan import Plan
from fnets.fitting._run_files import RunFiles, identity_of
from fnets.fitting._settings import Settings, asked_settings, choose_settings, implied_settings
from fnets.fitting._sources import later_columns, open_source, options_of_read, trained_columns
from fnets.fitting._starts import choose_start
from fnets.fitting._streams import sample_of_values
from fnets.inference import Model
from fnets.recipes import recipe_for
from fnets.runtime import Input, PathLike
from fnets.tasks import Task, ThresholdSpec, has_goal
from fnets.training import Checkpoints, check_processes_agree


def prepare(
    module: Any,
    data: Any,
    task: Task | type[Task] | str | None = None,
    *,
    inputs: Input | type[Input] | str | Sequence[str] | Mapping[str, Any] | None = None,
    valid: Any = None,
    tokenizer: Any = None,
    vectors: PathLike | None = None,
    start_from: Model | None = None,
    threshold: ThresholdSpec | None = None,
    per_label: bool = False,
    devices: Any = None,
    platform: str | None = None,
    checkpoints: Checkpoints | None = None,
    **settings: Any,
) -> Plan:
    """Do everything that `fit` does before it trains, and return the `Plan` of the run.

    It reads and checks the examples, chooses the defaults, learns the vocabulary and the labels, and encodes the
    examples. It compiles nothing.

    >>> import fnets
    >>> plan = prepare(fnets.models.BOW(), fnets.data.sample("train"), epochs=2)
    >>> plan.examples.task.labels, plan.settings.epochs
    (['neg', 'pos'], 2)

    The other arguments are as in `fnets.fit`.

    Args:
        checkpoints: the `fnets.training.Checkpoints` that `Trainer.train` will get too. A run that is resumed takes
            its vocabulary from there.
        settings: any attributes of `Settings`, such as `epochs`.
    """
    recipe = None
    if module is not None:
        recipe = recipe_for(module)
        check_module(recipe.net)
        if start_from is None:
            task = recipe.task_for(task)
    if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
        raise TypeError("prepare shares its checkpoints with Trainer.train. Give both one fnets.training.Checkpoints.")
    asked = asked_settings(settings, has_valid=valid is not None)
    start = choose_start(start_from, task, inputs, tokenizer, vectors, asked.get("vocab_size"))
    places = choose_places(devices, platform)
    thresholds = ThresholdOptions(threshold, per_label)

    with checkpoints or contextlib.nullcontext():
        files = RunFiles(checkpoints)
        reading = options_of_read(trained_columns(start.continued), task, inputs)
        dataset, passes = open_source(data, asked.get("shuffle_buffer"), reading)
        if not len(dataset):
            raise ValueError("There are no examples to train on. Give at least one of each label.")
        if not files.takes_guessed_kinds or (recipe is not None and recipe.reads_only_texts):
            dataset = without_guessed_kinds(dataset)
        learning = {"min_count": asked.get("min_count", Settings.min_count), **files.learning}
        task, dataset = start.task_for(without_weightless(dataset), learning)
        thresholds.check(task)

        if recipe is None:
            recipe = recipe_for(default_module(dataset, task, inputs))
        recipe = recipe.with_net(fill_fields(recipe.net, **files.fields))
        recipe, task = start.adapted(recipe, dataset, task)
        implied = implied_settings(asked, len(dataset), has_valid=valid is not None, fits_threshold=has_goal(threshold))
        chosen = choose_settings(recipe, dataset, task, implied | asked, files.settings)
        if passes and isinstance(data, Iterator) and chosen.epochs > 1 and not chosen.steps_per_epoch:
            raise ValueError(
                "An iterator can be read only once. Give steps_per_epoch, or an iterable that starts again."
            )

        if valid is not None:
            valid = read_like(later_columns(start.continued, dataset), valid)
        split = split_examples(task, dataset, valid, chosen)
        can_look_ahead = passes is not None and not isinstance(data, Iterator) and not chosen.steps_per_epoch
        if can_look_ahead and not files.is_from_older_release:
            split = dataclasses.replace(split, sample=sample_of_values(data, dataset, reading))
        if has_goal(threshold) and not len(split.validation):
            raise ValueError("A threshold is fitted on validation examples. Give valid, or a valid_fraction above 0.")
        if is_distributed(places):
            check_processes_agree({"data": fingerprint(dataset), "validation": fingerprint(split.validation)})
        learned = start.inputs_for(recipe, split, chosen, files)
        examples = encode_split(split, learned, chosen.min_count, in_shares=is_distributed(places))
        hashes = input_hashes(dataset[split.rows])
        if valid is not None:
            warn_of_overlap(hashes, split.validation, "validation")

        recipe, first_params = start.sized(recipe, examples, chosen.seed)
        identity = {}
        if checkpoints is not None or jax.process_count() > 1:
            identity = identity_of(recipe.net, examples, chosen, start.digest())
        if checkpoints is not None:
            checkpoints.check(identity)
        files.keep_tokenizer(examples.tokenizer)
        if recipe.shapes_follow_data and files.is_from_older_release:
            first_params = files.read_params

    loss = net_loss(recipe.net, recipe.task_for_training(examples.task), examples.towers, recipe.penalty(examples))
    return Plan(
        recipe, examples, chosen, loss, identity, first_params, start, passes, hashes, thresholds, files, places
    )
