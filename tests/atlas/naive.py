"""The measures of position and frequency, written as their definitions, for each column."""

import numpy as np


def frequency_bins(logs, low, high):
    return np.digitize(logs, np.linspace(low, high, 17)[1:-1])


def across_tokens(values, tokens, bins):
    """The sum of squares that different tokens share. The estimate can be negative."""
    values, joined, waiting = values - values.mean(0), [], np.zeros(len(bins), bool)
    for number in np.unique(bins)[::-1]:
        waiting = waiting | (bins == number)
        if len(np.unique(tokens[waiting])) > 1:
            joined.append(waiting)
            waiting = np.zeros(len(bins), bool)
    joined[-1] = joined[-1] | waiting
    total = 0
    for members in joined:
        rows, differ = values[members], tokens[members][:, None] != tokens[members]
        total += len(rows) * (rows * (differ @ rows)).sum(0) / differ.sum()
    return total


def between_bins(values, bins):
    """One-way analysis of variance: the sum of squares between bins, less that of noise."""
    values, kinds = values - values.mean(0), np.unique(bins)
    between = sum((bins == k).sum() * np.square(values[bins == k].mean(0)) for k in kinds)
    within = np.square(values).sum(0) - between
    return between - (len(kinds) - 1) * within / (len(bins) - len(kinds))
