import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

from fnets.models import Ngram
from fnets.sklearn import EXPECTED_FAILED_CHECKS, Classifier, Regressor

TEXTS = [f"the {word} n{n % 3}" for n in range(12) for word in ("dull", "fine")]
WORDS_ONLY = Ngram(characters=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # The checks give odd data on purpose.
@estimator_checks.parametrize_with_checks(
    [Classifier(), Regressor()], expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS
)
def test_the_checks_of_scikit_learn(estimator, check):
    check(estimator)


def test_lists_are_a_matrix_and_weights_reach_the_examples(monkeypatch):
    given = []
    monkeypatch.setattr("fnets.sklearn.fit", lambda _, data, **__: given.append(data))
    X = np.arange(12).reshape(6, 2)
    for rows in (X, X.tolist()):
        Regressor().fit(rows, X[:, 0], sample_weight=range(6))
    assert given[0].kinds == given[1].kinds == {"x0": "number", "x1": "number"} and list(given[0]) == list(given[1])
    assert given[1].weights.tolist() == list(range(6))
    Classifier(inputs="ids").fit(X.tolist(), [0, 1] * 3)
    assert given[2].texts == X.tolist()


@pytest.mark.thinned
@pytest.mark.parametrize("pair", [(10, 2), (True, False), ("a", "A"), ("", "nan"), (2.0, -1.0)], ids=str)
def test_labels_come_back_as_they_were_given(pair):
    y = np.array(pair * 12)
    classifier = Classifier(WORDS_ONLY).fit(TEXTS, y)
    found = classifier.predict(np.array(TEXTS))
    assert found.dtype == y.dtype and found.tolist() == y.tolist()
    assert classifier.classes_[classifier.predict_proba(TEXTS).argmax(1)].tolist() == y.tolist()


def test_a_matrix_of_flags_gives_a_matrix():
    y = np.array([[0, 1, 0], [0, 1, 1]] * 12)
    np.testing.assert_array_equal(Classifier(WORDS_ONLY).fit(pd.Series(TEXTS), y).predict(TEXTS), y)


@pytest.mark.parametrize("y", [[1.0, 5.0], [[1.0], [5.0]], [[1.0, -2.0], [5.0, 0.0]]], ids=["flat", "column", "two"])
def test_numbers_come_back_in_the_shape_of_y(y):
    table = pd.DataFrame({"review": TEXTS})
    found = Regressor(WORDS_ONLY, epochs=10).fit(table, y * 12).predict(table.assign(other=1))
    assert found.shape == np.shape(y * 12)
    np.testing.assert_allclose(found, y * 12, atol=0.5)


@pytest.mark.slow
def test_the_columns_of_a_table_are_inputs():
    table = pd.DataFrame({"review": TEXTS, "price": [1.5, 1.5, 9.0, 9.0] * 6})
    whole, y = table.assign(leak=table.price * 2), table.price > 5
    classifier = Classifier(inputs=["review", "price"]).fit(whole, y)
    assert list(classifier.model_.inputs) == ["review", "price"] and classifier.n_features_in_ == 3
    assert classifier.score(table[["price", "review"]], y) == classifier.score(whole.to_numpy(), y) == 1


def test_the_columns_to_predict_from_are_those_of_the_last_fit(monkeypatch):
    monkeypatch.setattr("fnets.sklearn.fit", lambda *_, **__: None)
    table, y = pd.DataFrame({"id": range(24), "review": TEXTS}), [0, 1] * 12
    classifier = Classifier(inputs={"review": "text"}).fit(table, y)
    assert classifier.feature_names_in_.tolist() == ["id", "review"]
    assert classifier._values({"review": TEXTS}) == classifier._values(table.to_numpy()) == TEXTS
    with pytest.raises(ValueError, match="reads the column 'review', but X has only 'id'"):
        classifier.predict(table[["id"]])
    with pytest.raises(ValueError, match="X has 3 features, but Classifier is expecting 2"):
        classifier.predict(np.ones((4, 3)))
    with pytest.raises(TypeError, match="column 'review' of X is a str"):
        classifier.predict({"review": "fine"})
    with pytest.raises(ValueError, match="inputs names the column 'review'"):
        classifier.fit(table[["id"]], y)
    classifier.set_params(inputs=None).fit(TEXTS, y)
    assert not {"n_features_in_", "feature_names_in_"} & set(vars(classifier))
    assert classifier._values(table[["review"]]) == TEXTS


@pytest.mark.slow
def test_a_pipeline_is_scored_dumped_and_loaded(tmp_path):
    pipeline, y = make_pipeline(FunctionTransformer(np.char.upper), Classifier(WORDS_ONLY)), [0, 1] * 12
    assert cross_val_score(pipeline, TEXTS, y, cv=2).tolist() == [1, 1]
    joblib.dump(pipeline.fit(TEXTS, y), tmp_path / "pipeline")
    assert joblib.load(tmp_path / "pipeline").predict(TEXTS).tolist() == y
    with pytest.raises(NotFittedError):
        clone(pipeline[-1]).predict(TEXTS)


@pytest.mark.slow
def test_a_grid_is_searched_by_several_jobs():
    grid = {"module__order": [1, 2], "epochs": [2]}
    search = GridSearchCV(Classifier(WORDS_ONLY), grid, cv=2, n_jobs=2, scoring="roc_auc").fit(TEXTS, [0, 1] * 12)
    assert (
        search.best_score_ == 1 and search.best_estimator_.model_.module.order == search.best_params_["module__order"]
    )


def test_mistakes_are_named():
    assert is_classifier(Classifier()) and is_regressor(Regressor())
    assert repr(clone(Classifier(Ngram(), epochs=2))) == "Classifier(epochs=2, module=Ngram(...))"
    with pytest.raises(TypeError, match="'epoch' is no option of fnets.fit"):
        Classifier(epoch=2)
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        Classifier().fit(TEXTS, [0, 1])
    with pytest.raises(ValueError, match="Unknown label type"):
        Classifier().fit(TEXTS, np.linspace(0, 1, 24))


@pytest.mark.slow
def test_scikit_learn_is_an_extra():
    program = "import sys; sys.modules['sklearn'] = None; from fnets import *; import fnets.sklearn"
    failed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "fnets.sklearn needs sklearn, which comes with the extra 'sklearn'" in failed.stderr
