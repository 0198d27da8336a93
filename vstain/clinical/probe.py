"""Linear probes from features to clinical labels, validated by patient (PAINT, Tables 2-4)."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import pearsonr, spearmanr
from sklearn import metrics
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from vstain.colour import Floats
from vstain.data.splits import stratified_folds

CLASSIFICATION = "acc", "auc", "f1", "kappa"
REGRESSION = "r2", "spearman", "pearson", "mse"
_PENALTIES = np.array([10, 1, 0.1, 0.01, 0.001])
"""L2 penalties for each training image, on standardised features."""
_INNER_FOLDS = 3


@dataclass(frozen=True)
class Outcome:
    predictions: Floats
    """For each image, by the probe that never saw its patient."""
    scores: dict[str, list[float | None]]
    """By metric, for each fold. None where the fold's labels do not define it."""


def assign_folds(
    patients: Sequence[str], targets: Floats, classes: bool, folds: int = 4, seed: int = 0
) -> NDArray[np.intp]:
    """Each image's fold, from 1, balanced by class or by quartile. No patient is in two."""
    strata = targets if classes else np.digitize(targets, np.quantile(targets, [0.25, 0.5, 0.75]))
    return np.array(stratified_folds(patients, strata.tolist(), folds, seed))


def cross_validate(
    features: Floats, targets: Floats, patients: Sequence[str], folds: NDArray[Any], classes: bool
) -> Outcome:
    """Logistic or ridge regression from (N, D) features, tested on each fold in turn.

    The scaling and the penalty come from the training patients alone.
    """
    who, labels = np.array(patients), np.unique(targets) if classes else None
    predictions = np.zeros(len(targets))
    scores: dict[str, list[float | None]] = {
        m: [] for m in (CLASSIFICATION if classes else REGRESSION)
    }
    for fold in np.unique(folds):
        test = folds == fold
        x, y = features[~test], targets[~test]
        penalty = _choose_penalty(x, y, who[~test].tolist(), labels)
        (output,) = _fit(x, y, features[test], np.array([penalty]), labels)
        if labels is None:
            predictions[test] = output
            figures = _regression(targets[test], output)
        else:
            predictions[test] = labels[output.argmax(axis=1)]
            figures = _classification(targets[test], output, labels)
        for each, figure in zip(scores.values(), figures, strict=True):
            each.append(float(figure) if np.isfinite(figure) else None)
    return Outcome(predictions, scores)


def _fit(x: Floats, y: Floats, unseen: Floats, penalties: Floats, labels: Floats | None) -> Floats:
    """For each penalty, the predictions for `unseen`: values, or each label's probability."""
    scaler = StandardScaler()
    x, unseen = scaler.fit_transform(x), scaler.transform(unseen)
    if labels is None:
        ridge = Ridge(penalties * len(y)).fit(x, np.tile(y[:, None], len(penalties)))
        return ridge.predict(unseen).reshape(len(unseen), -1).T.clip(y.min(), y.max())
    outputs, seen = np.zeros((len(penalties), len(unseen), len(labels))), np.isin(labels, y)
    model = LogisticRegression(max_iter=300, warm_start=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the weakest penalties converge slowly
        for output, penalty in zip(outputs, penalties, strict=True):
            model.set_params(C=1 / (penalty * len(y)))
            output[:, seen] = model.fit(x, y).predict_proba(unseen) if seen.sum() > 1 else 1
    return outputs


def _choose_penalty(x: Floats, y: Floats, patients: list[str], labels: Floats | None) -> float:
    if len(set(patients)) < _INNER_FOLDS:
        return 1
    folds = assign_folds(patients, y, labels is not None, _INNER_FOLDS)
    losses = np.zeros(len(_PENALTIES))
    for fold in np.unique(folds):
        test = folds == fold
        if test.all():
            return 1
        truth = y[test] if labels is None else y[test, None] == labels
        errors = _fit(x[~test], y[~test], x[test], _PENALTIES, labels) - truth
        losses += np.square(errors).reshape(len(losses), -1).sum(axis=1)
    return float(_PENALTIES[losses.argmin()])


def _regression(truth: Floats, predicted: Floats) -> list[float]:
    varies, moves = np.ptp(truth) > 0, np.ptp(truth) > 0 and np.ptp(predicted) > 0
    return [
        metrics.r2_score(truth, predicted) if varies else np.nan,
        spearmanr(truth, predicted).statistic if moves else np.nan,
        pearsonr(truth, predicted).statistic if moves else np.nan,
        metrics.mean_squared_error(truth, predicted),
    ]


def _classification(truth: Floats, probabilities: Floats, labels: Floats) -> list[float]:
    """With more than two classes, AUC and F1 are unweighted means over the classes."""
    predicted, present = (
        labels[probabilities.argmax(axis=1)],
        np.flatnonzero(np.isin(labels, truth)),
    )
    accuracy = np.mean(truth == predicted)
    if len(present) < 2:
        return [accuracy, np.nan, np.nan, np.nan]
    areas = [metrics.roc_auc_score(truth == labels[i], probabilities[:, i]) for i in present]
    counted = labels[1:] if len(labels) == 2 else None
    f1 = metrics.f1_score(truth, predicted, labels=counted, average="macro", zero_division=0)
    return [accuracy, np.mean(areas), f1, metrics.cohen_kappa_score(truth, predicted)]
