from tests.promises.surface import recorded, surface


def test_nothing_that_was_public_has_gone_or_changed():
    now = surface()
    needs = dict(line.split(" needs ") for line in now if " needs " in line)

    def needs_less(line):
        name, _, earlier = line.partition(" needs ")
        return name in needs and {*needs[name].split(", ")} <= {*earlier.split(", "), "nothing"}

    assert sorted(line for line in recorded() - now if not needs_less(line)) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(surface() - recorded()) == [], "If meant: python -m tests.promises.surface"
