import re

from tests.promises.surface import recorded, surface

BOUNDED = re.compile(r"(key .*) takes int in \[(\d+), (\d+)\]")


def test_nothing_that_was_public_has_gone_or_changed():
    now = surface()
    needs = dict(line.split(" needs ") for line in now if " needs " in line)

    def needs_less(line):
        name, _, earlier = line.partition(" needs ")
        return name in needs and {*needs[name].split(", ")} <= {*earlier.split(", "), "nothing"}

    def takes_more(line):
        old = BOUNDED.fullmatch(line)
        same_key = (new for new in map(BOUNDED.fullmatch, now) if old and new and new[1] == old[1])
        return any(int(new[2]) <= int(old[2]) and int(new[3]) >= int(old[3]) for new in same_key)

    assert sorted(old for old in recorded() - now if not (needs_less(old) or takes_more(old))) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(surface() - recorded()) == [], "If meant: python -m tests.promises.surface"
