"""Noisy evaluations, counts, means and vocabularies, each exactly what a grant was charged for."""

from dp_gate.statistics.estimates import Estimate
from dp_gate.statistics.evaluation import Band, Evaluation, Metrics, evaluate
from dp_gate.statistics.summaries import count, counts, means
from dp_gate.statistics.vocabularies import vocabulary

__all__ = [
    "Band",
    "Estimate",
    "Evaluation",
    "Metrics",
    "count",
    "counts",
    "evaluate",
    "means",
    "vocabulary",
]
