"""The comparison behind `make newest`, on toy source trees."""

import pytest

from tools.changes import changes
from tools.source_tree import SourceTree

OLD = '''
LIMIT = 10

@dataclass
class Arguments:
    model: str = ""

    def check(self):
        return True

class Base:
    def __init__(self):
        self.running = []

    def inherited(self):
        return 1

class Scheduler(Base):
    def _reserve(self, request, count=1):
        """Keeps room."""
        room = self.budget - request.size
        return min(count, room)
'''
METHODS = ("Scheduler._reserve", "Scheduler.inherited", "Scheduler.running", "Scheduler.never_there")
NAMES = [("toy", name) for name in ("LIMIT", "Arguments.__init__", *METHODS)]


@pytest.fixture
def after(tmp_path):
    def compare(before, now):
        assert before in OLD
        for name, source in (("old", OLD), ("new", OLD.replace(before, now))):
            (tmp_path / name).mkdir()
            (tmp_path / name / "toy.py").write_text(source)
        return list(changes(NAMES, SourceTree(tmp_path / "old"), SourceTree(tmp_path / "new")))

    return compare


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("Keeps room.", "Says more."),
        ("min(count, room)", "min(\n count,  # a comment\n room,\n)"),
        ("return True", "return False"),
        ("    def inherited", "    def never_there(self): ...\n    def inherited"),
    ],
)
def test_comments_docstrings_layout_and_other_code_are_no_change(after, before, now):
    assert after(before, now) == []


@pytest.mark.parametrize(
    ("before", "now", "attribute", "kind", "detail"),
    [
        ("_reserve", "_clip", "Scheduler._reserve", "name", "gone; perhaps it is now Scheduler._clip"),
        ("inherited(self):\n        return 1", "other(a, b): ...", "Scheduler.inherited", "name", "gone"),
        ("self.running", "self.active", "Scheduler.running", "name", "gone"),
        ("request, count", "key, request, count", "Scheduler._reserve", "parameters", "+key"),
        ("count=1", "count=2", "Scheduler._reserve", "parameters", "-count=1, +count=2"),
        (
            "self, request",
            "request, self",
            "Scheduler._reserve",
            "parameters",
            "reordered to (request, self, count=1)",
        ),
        ("model: str", "path: str", "Arguments.__init__", "parameters", "-model, +path"),
        ("return 1", "return 2", "Scheduler.inherited", "body", "+1 -1 lines"),
        ("= []", "= {}", "Scheduler.running", "body", "+1 -1 lines"),
        ("= 10", "= 20", "LIMIT", "body", "+1 -1 lines"),
        ("= 10", "= 10\n_copy = LIMIT", "LIMIT", "body", "+1 -0 lines"),
    ],
)
def test_a_change_is_told_by_its_kind(after, before, now, attribute, kind, detail):
    assert [(one.attribute, one.kind, one.detail) for one in after(before, now)] == [
        (attribute, kind, detail)
    ]


def test_the_diff_shows_the_changed_lines(after):
    [change] = after("min(", "max(")
    assert change.diff.endswith("-    return min(count, room)\n+    return max(count, room)")
