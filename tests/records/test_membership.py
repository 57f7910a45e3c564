from collections import Counter

import numpy as np
import pytest

from dp_gate.records.membership import UNKNOWN, match, repeated_by_label

BOUND = {id_: id_ % 4 for id_ in range(12)}


def register(low=-(2**31), high=2**31):
    for label in range(max(low, 0), min(high, 3) + 1):
        yield label, np.array([i for i, own in BOUND.items() if own == label], np.uint64)


@pytest.mark.parametrize("seed", range(5))
def test_labels_and_repeats_are_those_of_a_dictionary(seed):
    random = np.random.default_rng(seed)
    skipped = 0
    for _ in range(100):
        rows = [row for row in BOUND.items() if random.random() < 0.9]
        rows += [(int(random.integers(15)), random.integers(5)) for _ in range(random.integers(4))]
        ids, hints = random.permutation(rows).T
        labels, exact = match(ids.astype(np.uint64), register, hints.astype(np.int32))
        assert labels.tolist() == [BOUND.get(id_, UNKNOWN) for id_ in ids]
        counts = Counter(ids)
        again = repeated_by_label(ids.astype(np.uint64), labels, skip=exact)
        assert again.tolist() == [counts[id_] > 1 for id_ in ids]
        skipped += len(exact)
    assert skipped > 100
