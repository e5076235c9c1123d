"""A pytest plugin that keeps the fast and the slow tier within their time limits.

`@pytest.mark.sample(n)` leaves n cases of a parametrized test in its tier, and marks the others `exhaustive`.
"""

from collections import Counter, defaultdict

import pytest

# The files that take longest start first, so that the two workers finish together.
LONGEST_FILES = ["test_vllm_target.py", "test_vllm_exports.py", "test_ranks.py", "test_slow.py", "test_slurm.py"]


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    cases_by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sample"):
            cases_by_test[item.function].append(item)

    for cases in cases_by_test.values():
        (count,) = cases[0].get_closest_marker("sample").args
        for case in _left_out(cases, count):
            case.add_marker(pytest.mark.exhaustive)

    items.sort(key=lambda item: [*LONGEST_FILES, item.path.name].index(item.path.name))


def _left_out(cases, count):
    """Keeps, one after another, the case whose arguments the kept ones have used least. Returns the rest."""
    remaining = list(cases)
    uses = Counter()

    def arguments(case):
        return [(name, repr(value)) for name, value in case.callspec.params.items()]

    for _ in range(min(count, len(cases))):
        kept = min(remaining, key=lambda case: sum(uses[argument] for argument in arguments(case)))
        remaining.remove(kept)
        uses.update(arguments(kept))
    return remaining
