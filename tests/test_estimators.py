"""The scikit-learn estimators, in scikit-learn's own tools and checks."""

import gc
import os
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import bertsmith
from bertsmith import TextClassifier, TextEncoder, TextRegressor
from support.tasks import rows_for

TRAIN, TEST = (pd.DataFrame(rows_for("classify", count, seed)) for count, seed in ((60, 0), (20, 1)))
IS_BIRD = (TRAIN["label"] == "鸟").to_numpy()
FP32 = {"precision": "fp32"}


# Its other checks give numbers as X.
@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_no_attributes_set_in_init",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_parameters_default_constructible",
        "check_get_params_invariance",
        "check_set_params",
        "check_mixin_order",
        "check_valid_tag_types",
        "check_estimator_tags_renamed",
    ],
)
@pytest.mark.parametrize("kind", [TextClassifier, TextRegressor, TextEncoder])
def test_scikit_learns_checks(trained, kind, check):
    getattr(estimator_checks, check)(kind.__name__, kind(str(trained)))


@pytest.mark.parametrize("pair", [(False, True), (10, 9), (1.0, 2.0), ("Good", "good"), ("", "NA"), ("a, b", "鸟")])
def test_labels_come_back_in_their_own_type(trained, pair):
    labels = np.array(pair)[IS_BIRD.astype(int)]
    classifier = TextClassifier(trained, **FP32).fit(TRAIN["text"], labels)
    predicted, probabilities = classifier.predict(TRAIN["text"]), classifier.predict_proba(TRAIN["text"])
    assert predicted.dtype == labels.dtype and (predicted == labels).mean() > 0.9
    assert classifier.classes_.tolist() == sorted(pair) and probabilities.sum(1) == pytest.approx(1)


def test_a_fit_leaves_nothing_behind_and_its_pickle_needs_nothing(trained, cache):
    classifier = TextClassifier(bertsmith.load(trained), **FP32).fit(TRAIN[["text"]], TRAIN["label"])
    assert not list(cache.glob("*")) and "folds" not in classifier.model_.run
    folder, stored = os.fspath(classifier.model_._unchanged_files()), pickle.dumps(classifier)
    texts = [*TEST["text"], None, "Привет"]
    expected = classifier.predict_proba(texts)
    assert expected[-2:] == pytest.approx(np.tile([1 - IS_BIRD.mean(), IS_BIRD.mean()], (2, 1)))
    with pytest.raises(NotFittedError):
        clone(classifier).predict(texts)
    del classifier
    gc.collect()
    assert not os.path.exists(folder)
    assert pickle.loads(stored).predict_proba(texts) == pytest.approx(expected)


def test_a_row_counts_by_its_weight(trained):
    """Each text has both labels, so the best answer is the weighted mean."""
    texts, labels = [*TRAIN["text"]] * 2, [0] * 60 + [1] * 60
    weights = [0.5] * 60 + [2] * 60
    options = {"batch_tokens": 4000, **FP32}
    assert TextRegressor(trained, **options).fit(texts, labels, weights).predict(texts).mean() == pytest.approx(
        0.8, abs=0.05
    )
    classifier = TextClassifier(trained, **options).fit(texts, labels, weights)
    assert classifier.predict_proba(texts)[:, 1].mean() == pytest.approx(0.8, abs=0.05)

    plain = TextClassifier(trained, **FP32).fit(TRAIN["text"], TRAIN["label"])
    padded = clone(plain).fit([*TRAIN["text"], "the owl"], [*TRAIN["label"], "other"], [3] * 60 + [0])
    assert padded.predict_proba(TEST["text"]) == pytest.approx(
        np.insert(plain.predict_proba(TEST["text"]), 1, 0, 1)
    )


def test_they_work_in_searches_and_pipelines(trained):
    search = GridSearchCV(TextClassifier(trained, **FP32), {"lr": [1e-4, 1e-3]}, cv=2, error_score="raise")
    assert search.fit(TRAIN["text"], TRAIN["label"]).score(TEST["text"], TEST["label"]) > 0.8
    amounts = pd.DataFrame(rows_for("regress", 90))
    assert cross_val_score(TextRegressor(trained, **FP32), amounts["text"], amounts["label"], cv=2).min() > 0.5

    columns = make_column_transformer((TextEncoder(trained, **FP32), "text")).set_output(transform="pandas")
    pipeline = make_pipeline(columns, LogisticRegression(C=100)).fit(TRAIN, TRAIN["label"])
    assert pickle.loads(pickle.dumps(pipeline)).score(TEST, TEST["label"]) > 0.8
    np.testing.assert_array_equal(columns.transform(TEST), bertsmith.load(trained, **FP32).embed(TEST["text"]))


def test_two_columns_are_pairs(trained):
    pairs = TRAIN[["text"]].assign(second="the barn")
    classifier = TextClassifier(trained, steps=2, **FP32).fit(pairs, TRAIN["label"])
    expected = classifier.model_.predict({"text": TRAIN["text"][0], "pair": "the barn"})["scores"]
    assert classifier.predict_proba(pairs[:1])[0] == pytest.approx(list(expected.values()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("one text", [0]), "column of texts"),
        ((np.zeros((2, 1)), [0, 1]), "strings"),
        ((["owl", "cat"], [0, 1, 1]), "inconsistent"),
        ((["owl", "cat"], [0.5, 1.7]), "continuous"),
        ((["owl", "cat"], [0, 1], [1, -1]), "sample_weight"),
        ((["owl", "cat"], [1, 1]), "takes two"),
    ],
)
def test_bad_input_is_refused(trained, arguments, message):
    with pytest.raises(ValueError, match=message):
        TextClassifier(trained).fit(*arguments)
