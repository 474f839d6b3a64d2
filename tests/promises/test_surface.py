from tests.promises.surface import recorded, surface


def test_nothing_that_was_public_has_gone_or_changed():
    assert sorted(recorded() - surface()) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(surface() - recorded()) == [], "If meant: python -m tests.promises.surface"
