import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import wholestep as ws
from tests.nn.reference import integers, normal
from wholestep import metrics, nn

# Class 4 is never a label or a prediction, and class 3 is a label that is never predicted.
SCORES, LABELS = normal(23, 5) - np.float32([0, 0, 0, 50, 99]), integers(4, 23)
WEIGHTS = np.abs(normal(23))


def all_metrics():
    made = {"accuracy": metrics.Accuracy(), "top": metrics.TopKAccuracy(2), "matrix": metrics.ConfusionMatrix(5)}
    for kind in (metrics.Precision, metrics.Recall, metrics.F1):
        made |= {f"{kind.__name__} {x}": kind(5, average=x) for x in ("macro", "micro", "weighted", None)}
    return made | {"loss": metrics.Mean(lambda x, y: nn.cross_entropy(x, y, reduction="none"))}


def by_definition(weights):
    guesses, matrix = SCORES.argmax(axis=1), np.zeros((5, 5))
    np.add.at(matrix, (LABELS, guesses), weights)
    right, own = matrix.diagonal(), SCORES[np.arange(23), LABELS]
    precision, recall = (right / np.maximum(matrix.sum(axis=axis), 1e-30) for axis in (0, 1))
    expected = {
        "accuracy": np.average(guesses == LABELS, weights=weights),
        "top": np.average((own[:, None] < SCORES).sum(axis=1) < 2, weights=weights),
        "matrix": matrix,
        "loss": np.average(np.log(np.exp(SCORES).sum(axis=1)) - own, weights=weights),
    }
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-30)
    for name, ratios in (("Precision", precision), ("Recall", recall), ("F1", f1)):
        expected[f"{name} None"], expected[f"{name} macro"] = ratios, ratios[:4].mean()
        expected[f"{name} weighted"] = np.average(ratios, weights=matrix.sum(axis=1))
        expected[f"{name} micro"] = expected["accuracy"]
    return expected


def updated(tree, scores, labels, weight=None):
    return {name: metric.update(scores, labels, weight=weight) for name, metric in tree.items()}


def assert_computes(tree, expected):
    for name, metric in tree.items():
        assert_allclose(metric.compute(), expected[name], rtol=1e-5, err_msg=name)


def test_metrics_accumulate_weighted_examples_in_a_compiled_step(device):
    step, tree = ws.jit(updated, donate=0, device=device), all_metrics()
    for rows in (slice(10), slice(10, 20), slice(20, None)):
        tree = step(tree, SCORES[rows], LABELS[rows], WEIGHTS[rows])
    assert_computes(tree, by_definition(WEIGHTS))


def test_metrics_merge_and_reset():
    first, second = (updated(all_metrics(), SCORES[rows], LABELS[rows]) for rows in (slice(5), slice(5, None)))
    second["loss"] = first["loss"].reset().update(SCORES[5:], LABELS[5:])  # only metrics of one function merge
    assert_computes({name: first[name].merge(second[name]) for name in first}, by_definition(np.ones(23)))
    assert_computes(updated({name: x.reset() for name, x in first.items()}, SCORES, LABELS), by_definition(np.ones(23)))


def test_ignored_labels_and_empty_batches_count_for_nothing():
    tree, kept = all_metrics(), np.arange(23) % 4 > 0
    del tree["loss"]
    tree = updated(updated(tree, SCORES[:0], LABELS[:0]), SCORES, np.where(kept, LABELS, -100))
    assert_computes(tree, by_definition(kept))


def test_a_metric_of_nothing_is_nan():
    assert all(np.isnan(x.compute()).all() for name, x in all_metrics().items() if name != "matrix")


def test_uneven_batches_are_weighted_by_their_examples(device):
    @ws.jit(device=device)
    def step(means, losses):
        each, weighted, of_function = means
        weighted = weighted.update(losses.mean(), weight=len(losses))
        return each.update(losses), weighted, of_function.update(losses, ws.zeros_like(losses))

    means = metrics.Mean(), metrics.Mean(), metrics.Mean(nn.l1_loss)
    means = step(step(means, np.float32([10, 10])), np.float32([9]))
    assert_allclose([mean.compute() for mean in means], 9.666667, rtol=1e-6)


def test_counts_go_on_past_the_precision_of_float32(device):
    @ws.jit(device=device)
    def count(metric):
        return ws.scan(lambda metric, _: (metric.update([1], [1]), None), metric, length=100)[0]

    assert count(metrics.ConfusionMatrix(2).update([1], [1], weight=2**24)).compute()[1, 1] == 2**24 + 100


def test_padding_of_no_weight_may_be_nan_but_other_values_show():
    assert metrics.Mean().update([1.0, np.nan], weight=[1, 0]).compute() == 1
    assert metrics.Mean().update([np.inf]).update([1.0]).compute() == np.inf
    assert np.isnan(metrics.Mean().update([np.nan]).update([1.0]).compute())


def test_predictions_are_scores_or_labels_and_targets_are_labels_or_probabilities():
    forms = [
        metrics.Accuracy().update(SCORES.argmax(axis=1), LABELS.astype("uint8")),
        metrics.Accuracy().update(SCORES, np.eye(5)[LABELS]),
        metrics.Accuracy(axis=-1).update(SCORES[None], LABELS[None], weight=[2]),
        metrics.Accuracy().update(SCORES.T[None], LABELS[None]),
    ]
    assert_allclose([x.compute() for x in forms], (SCORES.argmax(axis=1) == LABELS).mean())


@pytest.mark.parametrize("dtype", [bool, int, float])
def test_a_threshold_reads_yes_or_no_predictions(dtype):
    logits, truth = np.float32([2, 1, 3, -1, -2, 5]), np.array([1, 0, 1, 1, 0, 0], dtype)
    made = [kind(2, average="binary", threshold=0.0) for kind in (metrics.Precision, metrics.Recall, metrics.F1)]
    assert_allclose([x.update(logits, truth).compute() for x in made], [1 / 2, 2 / 3, 4 / 7], rtol=1e-6)
    assert_array_equal(metrics.ConfusionMatrix(2, threshold=0.0).update(logits, truth).compute(), [[1, 2], [1, 2]])


def test_equal_scores_do_not_all_count_as_the_top():
    assert metrics.TopKAccuracy(2).update(np.zeros((4, 4)), np.arange(4)).compute() == 0.5


def test_scores_of_nan_are_never_among_the_top(device):
    made = {"top": metrics.TopKAccuracy(1), "wide": metrics.TopKAccuracy(3)}
    tree = ws.jit(updated, device=device)(made, np.full((3, 3), np.nan, np.float32), np.arange(3))
    assert [metric.compute() for metric in tree.values()] == [0, 0]


@pytest.mark.parametrize("label", [5, -1])
def test_a_bad_label_is_an_index_error(label, device):
    with pytest.raises(IndexError, match=f"label {label}, .* from 0 to 4"):
        ws.jit(lambda x, y: metrics.Accuracy().update(x, y), device=device)(SCORES[:1], np.array([label]))


def test_a_users_metric_has_the_shared_methods():
    class Errors(metrics.Metric):
        def __init__(self):
            self.count = ws.zeros(())

        def update(self, predictions, targets, *, weight=None):
            return self.replace(count=self.count + (predictions != targets).sum())

        def compute(self):
            return self.count

    once = Errors().update(ws.arange(3), ws.zeros(3))
    assert (once.merge(once).compute(), once.reset().compute()) == (4, 0)


MISTAKES = [
    (lambda: metrics.Accuracy().update(SCORES, LABELS[:, None]), ws.ShapeError, r"labels of shape \(23,\)"),
    (lambda: metrics.Accuracy().update(LABELS, LABELS[:, None]), ws.ShapeError, "a target for each prediction"),
    (lambda: metrics.Accuracy().update(SCORES[:, :1], LABELS), ws.ShapeError, "pass threshold"),
    (lambda: metrics.Accuracy().update(SCORES[:, 0], LABELS), ws.ShapeError, "pass threshold"),
    (lambda: metrics.Accuracy().update(SCORES, LABELS, weight=[1, 2]), ws.ShapeError, "one for each example"),
    (lambda: metrics.F1(3).update(SCORES, LABELS), ws.ShapeError, "made for 3 classes"),
    (lambda: metrics.F1(3, average="binary"), ws.ArgumentError, "only for 2 classes"),
    (lambda: metrics.Mean().update(SCORES, LABELS), ws.ArgumentError, "has no function"),
]


@pytest.mark.parametrize("mistake, kind, message", MISTAKES, ids=[row[2] for row in MISTAKES])
def test_a_mistake_is_explained(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_confusion_counts_are_exact_past_float32_and_int32(device):
    @ws.jit(device=device)
    def count(matrix):
        matrix = matrix.update([1], [1], weight=2.0**31).update([1, 1, 1], [1, 1, 0])
        return matrix.merge(metrics.ConfusionMatrix(2).update([1], [1])).compute()

    assert count(metrics.ConfusionMatrix(2)).tolist() == [[0, 1], [0, 2**31 + 3]]


def test_equal_weights_do_not_drift_within_a_large_batch(device):
    labels = np.ones(500_000, np.int32)
    matrix = ws.jit(lambda m, y: m.update(y, y, weight=0.1), device=device)(metrics.ConfusionMatrix(2), labels)
    assert matrix.compute()[1, 1].item() == pytest.approx(50_000, rel=1e-4)


@pytest.mark.slow
def test_one_batch_may_count_past_the_precision_of_float32():
    labels = np.ones(2**24 + 3, np.int8)
    matrix = ws.jit(lambda m, y: m.update(y, y))(metrics.ConfusionMatrix(2), labels)
    assert matrix.compute()[1, 1].item() == labels.size


@pytest.mark.parametrize("dtype", [ws.int32, ws.uint32])
def test_a_count_of_your_own_does_not_wrap_round(dtype, device):
    class Count(metrics.Metric):
        def __init__(self):
            self.seen = ws.asarray(ws.iinfo(dtype).max - 3, dtype=dtype)

        def update(self, predictions, targets, *, weight=None):
            return self.replace(seen=self.seen + len(targets))

        def compute(self):
            return self.seen

    update = ws.jit(lambda metric, y: metric.update(y, y), device=device)
    full = update(Count(), np.zeros(3))
    assert full.compute().item() == ws.iinfo(dtype).max
    for overflow in (lambda: update(full, np.zeros(3)), lambda: full.merge(full)):
        with pytest.raises(ws.BoundsError, match=r"dtype=ws\.int64"):
            overflow()
