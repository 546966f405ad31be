"""`fnets.fit` as scikit-learn estimators. They need the extra `sklearn`."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np

from fnets._examples import Dataset
from fnets.data import read
from fnets.fitting import fit, is_one_kind
from fnets.runtime import describe, import_extra, show, show_all
from fnets.tasks import Classify, Multilabel, Regress, Task

import_extra("sklearn", "sklearn", "fnets.sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted

__all__ = ["EXPECTED_FAILED_CHECKS", "Classifier", "Regressor"]

EXPECTED_FAILED_CHECKS = {
    "check_sample_weight_equivalence_on_dense_data": "Repeated examples fall into other batches than weighted ones do.",
    "check_methods_subset_invariance": "It allows a difference of 1e-7, and float32 rounds more coarsely than that.",
}
"""For `check_estimator(estimator, expected_failed_checks=...)`: the checks that may fail, each with the reason."""

_PARAMETERS = inspect.signature(fit).parameters.values()
_DEFAULTS = {x.name: x.default for x in _PARAMETERS if x.kind is x.KEYWORD_ONLY} | {"progress": False}


def _is_table(X: Any) -> bool:
    return hasattr(X, "columns") or isinstance(X, Mapping)


def _is_list_of_rows(X: Any) -> bool:
    """Whether it is a matrix in lists, as `X.tolist()` gives it."""
    if not isinstance(X, list | tuple) or not X or not all(isinstance(row, list | tuple) for row in X):
        return False
    if len(set(map(len, X))) > 1:
        return False
    cells = itertools.chain.from_iterable(X)
    return all(np.isscalar(cell) or np.ndim(cell) == 0 for cell in cells)


def _columns(X: Any, *, of_sequences: bool) -> dict[str, Any] | None:
    """The columns of a table or a matrix, by name. None for a list of texts or of other sequences.

    With `of_sequences`, each row of a matrix is one sequence.
    """
    if hasattr(X, "toarray"):
        raise TypeError("fnets reads raw texts, but got a sparse matrix. Take the vectorizer out of the pipeline.")
    if _is_table(X):
        columns = {str(name): X[name] for name in getattr(X, "columns", X)}
        for name, column in columns.items():
            if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
                raise TypeError(f"The column {show(name)} of X is {describe(column)}. Give a value for each example.")
        return columns
    if hasattr(X, "__array__"):
        X = np.asarray(X)
    if isinstance(X, str | bytes) or not hasattr(X, "__len__"):
        raise TypeError(f"X must be a list of texts, or a table, but got {describe(X)}.")
    if isinstance(X, np.ndarray) and X.dtype.kind in "biufc" and X.ndim < 3:
        check_array(X, ensure_all_finite="allow-nan", input_name="X")
    if of_sequences:
        return None
    if getattr(X, "ndim", 1) == 2:
        return {f"x{number}": column for number, column in enumerate(X.T)}
    if _is_list_of_rows(X):
        return {f"x{number}": list(column) for number, column in enumerate(zip(*X, strict=True))}
    return None


def _weights(sample_weight: Any, examples: int) -> np.ndarray:
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (examples,):
        raise ValueError(
            f"sample_weight has the shape {weights.shape}. Give one weight for each of {examples} examples."
        )
    if not weights.any():
        raise ValueError("Every sample weight is zero, so there is nothing to train on. Give at least one above zero.")
    return weights


def _chosen(columns: dict[str, Any], names: Collection[str], whose: str) -> dict[str, Any]:
    absent = [name for name in names if name not in columns]
    if absent:
        raise ValueError(
            f"{whose} the column {show(absent[0])}, but X has only {show_all(list(columns))}. Add it, or rename one."
        )
    return {name: columns[name] for name in names}


def _with_options_of_fit(function: Callable[..., None]) -> inspect.Signature:
    """The function's signature with `**options` spelled out, where scikit-learn reads an estimator's parameters."""
    own = list(inspect.signature(function).parameters.values())[:-1]
    options = [x.replace(default=_DEFAULTS[x.name]) for x in _PARAMETERS if x.name in _DEFAULTS]
    return inspect.Signature([*own, *options])


class _Estimator(BaseEstimator):
    inputs: Any  # The option of `fit`.

    def __init__(self, module: Any = None, **options: Any) -> None:
        unknown = sorted(set(options) - set(_DEFAULTS))
        if unknown:
            raise TypeError(f"{show(unknown[0])} is no option of fnets.fit. Choose from {', '.join(_DEFAULTS)}.")
        for name, value in {**_DEFAULTS, **options, "module": module}.items():
            setattr(self, name, value)

    __init__.__signature__ = _with_options_of_fit(__init__)  # type: ignore[attr-defined]

    def set_params(self, **params: Any) -> Self:
        """Set options of the estimator, or with `module__NAME` a field of its module. Returns self."""
        fields = {}
        options = {}
        for key, value in params.items():
            if key.startswith("module__"):
                fields[key.removeprefix("module__")] = value
            else:
                options[key] = value
        super().set_params(**options)
        if fields and self.module is None:
            raise ValueError(f"To set module__{next(iter(fields))}, give a module, such as fnets.models.Ngram().")
        if fields:
            self.module: Any = self.module.clone(**fields)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.allow_nan = True
        tags.target_tags.multi_output = True
        return tags

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        shown = []
        for name, value in self.get_params(deep=False).items():
            if value is _DEFAULTS.get(name):
                continue
            if name == "module":
                shown.append(f"module={type(value).__name__}(...)")
            else:
                shown.append(f"{name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _columns(self, X: Any) -> dict[str, Any] | None:
        """The option `inputs` may name one kind, such as "ids". Each row of a matrix is then a value of that kind."""
        return _columns(X, of_sequences=is_one_kind(self.inputs))

    def _read(self, X: Any, targets: list[Any], sample_weight: Any, task: str) -> Dataset:
        columns = self._columns(X)
        read_options: dict[str, Any] = {}
        if columns is None:
            columns = {"text": list(X)}
            if is_one_kind(self.inputs):
                read_options["inputs"] = {"text": self.inputs}
            else:
                read_options["text"] = "text"
        else:
            if isinstance(self.inputs, Mapping | list | tuple):
                columns = _chosen(columns, self.inputs, "inputs names")
            if isinstance(self.inputs, Mapping):
                read_options["inputs"] = dict(self.inputs)
            else:
                read_options["inputs"] = dict.fromkeys(columns)
        if not columns:
            raise ValueError("There is no column to learn from. Give X at least one, and name it in any inputs.")
        check_consistent_length(*columns.values(), targets)
        if len(targets) == 1:
            raise ValueError("X has only 1 sample, so there is nothing to learn. Give more.")
        prefix = "_" * max(map(len, columns))  # It makes the names below longer than the name of any column.
        table = columns | {f"{prefix}y": targets}
        if sample_weight is not None:
            table[f"{prefix}weight"] = _weights(sample_weight, len(targets))
            read_options["weight"] = f"{prefix}weight"
        return read(table, **read_options, label=f"{prefix}y", task=task)

    def _fit(self, X: Any, targets: list[Any], sample_weight: Any, task: Task | type[Task]) -> Self:
        options = {name: getattr(self, name) for name in _DEFAULTS}
        data = self._read(X, targets, sample_weight, task.name)
        if options["task"] is None and options["start_from"] is None:
            options["task"] = task
        if len(data) != len(targets):
            raise ValueError(f"{len(targets) - len(data):,} entries of y are missing. Remove those examples.")
        self.model_ = fit(self.module, data, **options)
        self._remember_columns(X, data)
        return self

    def _remember_columns(self, X: Any, data: Dataset) -> None:
        self._used_columns = list(data.kinds)
        columns = self._columns(X)
        self._all_columns = list(columns or self._used_columns)
        for stale in ("n_features_in_", "feature_names_in_"):
            self.__dict__.pop(stale, None)
        if columns is not None:
            self.n_features_in_ = len(self._all_columns)
        if _is_table(X):
            self.feature_names_in_ = np.array(self._all_columns, object)

    def _values(self, X: Any) -> Any:
        """What the model reads. Columns go by name if both `fit` and X have names, and otherwise by position."""
        check_is_fitted(self)
        columns = self._columns(X)
        if columns is None:
            return list(X)
        if not (_is_table(X) and hasattr(self, "feature_names_in_")):
            if len(columns) != len(self._all_columns):
                raise ValueError(
                    f"X has {len(columns)} features, but {type(self).__name__} is expecting {len(self._all_columns)} "
                    "features as input. Pass the columns that it was fitted on, in their order."
                )
            columns = dict(zip(self._all_columns, columns.values(), strict=True))
        columns = _chosen(columns, self._used_columns, "The model reads")
        if len(columns) > 1:
            return columns
        (column,) = columns.values()
        return list(column)


def _targets(y: Any, who: BaseEstimator) -> np.ndarray:
    if y is None:
        raise ValueError(f"{type(who).__name__} requires y to be passed, but the target y is None.")
    if hasattr(y, "toarray"):  # A sparse matrix.
        y = y.toarray()
    return np.asarray(y)


def _names(classes: np.ndarray) -> list[str]:
    """The model's label for each class. If `read` would merge or drop labels, as with "a" and "A", all get a number."""
    names = list(map(str, classes))
    with warnings.catch_warnings(action="ignore"):
        labels = [*names, "?"]
        trial = read((["text"] * len(labels), labels), task="classify")
    if list(trial.labels)[:-1] == names:
        return names
    return [f"{number} {name!r}" for number, name in enumerate(names)]


class Classifier(ClassifierMixin, _Estimator):
    """A scikit-learn classifier of raw texts, or of the columns of a table.

    `y` has a label of any type for each example, or is a matrix `[examples, labels]` of zeros and ones.

    Args:
        module: as for `fnets.fit`, whose other options it takes too. `progress` is off by default, and `inputs`
            chooses among the columns of X, which in a matrix are "x0", "x1" and so on.

    Attributes:
        classes_: the labels, in the order of the columns of `predict_proba`.
        model_: the `fnets.Model`, which `fnets.save` takes.
        n_features_in_, feature_names_in_: the number and the names of the columns given to `fit`, where X had them.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        tags.target_tags.multi_output = False
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model on the examples `X` and their answers `y`, each counted by its weight. Returns self."""
        y = _targets(y, self)
        check_classification_targets(y)
        if type_of_target(y) == "multilabel-indicator":
            self.classes_ = np.arange(y.shape[1])
            self._indicator_dtype = y.dtype
            self._label_names = list(map(str, self.classes_))
            targets: list[Any] = [self._names_of(np.flatnonzero(row)) for row in y]
            return self._fit(X, targets, sample_weight, Multilabel(self._label_names))
        self.classes_, numbers = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has {len(self.classes_)} class. A classifier needs examples of at least two.")
        self._label_names = _names(self.classes_)
        self._indicator_dtype = None
        return self._fit(X, self._names_of(numbers), sample_weight, Classify(self._label_names))

    def _names_of(self, numbers: np.ndarray) -> list[str]:
        return [self._label_names[number] for number in numbers]

    def _by_class(self, scores: np.ndarray) -> np.ndarray:
        columns = {label: number for number, label in enumerate(self.model_.labels)}
        return scores[:, [columns[name] for name in self._label_names]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class for each example, as float64 `[examples, classes]`."""
        values = self._values(X)
        found = self._by_class(self.model_.probabilities(values)).astype(np.float64)
        if self._indicator_dtype is None:
            return found / found.sum(1, keepdims=True)
        return found

    def predict(self, X: Any) -> np.ndarray:
        """The predicted labels, in the form and the type of `y`.

        If each example has one label and thresholds let none pass, the answer is the likeliest label.
        """
        values = self._values(X)
        scores = self.model_.scores(values)
        answers = self.model_.task_spec.decode(scores)
        if self._indicator_dtype is not None:
            flags = np.zeros((len(answers), len(self._label_names)), self._indicator_dtype)
            for example, answer in enumerate(answers):
                flags[example] = [name in answer for name in self._label_names]
            return flags
        numbers = {name: number for number, name in enumerate(self._label_names)}
        chosen = self._by_class(scores).argmax(1)
        for example, answer in enumerate(answers):
            if answer in numbers:
                chosen[example] = numbers[answer]
        return self.classes_[chosen]


class Regressor(RegressorMixin, _Estimator):
    """A scikit-learn regressor of raw texts, or of a table's columns. `y` is `[examples]` or `[examples, targets]`.

    Args:
        module: as for `fnets.fit`, whose other options it takes too. `progress` is off by default, and `inputs`
            chooses among the columns of X, which in a matrix are "x0", "x1" and so on.

    Attributes:
        model_: the `fnets.Model`, which `fnets.save` takes.
        n_features_in_, feature_names_in_: the number and the names of the columns given to `fit`, where X had them.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model on the examples `X` and their answers `y`, each counted by its weight. Returns self."""
        y = check_array(_targets(y, self), ensure_2d=False, dtype=np.float64, input_name="y")
        self._fit(X, y.tolist(), sample_weight, Regress)
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The predicted numbers, as float64 `[examples]` or `[examples, targets]`, like `y`."""
        values = self._values(X)
        return self.model_.scores(values).astype(np.float64).reshape(-1, *self._target_shape)
