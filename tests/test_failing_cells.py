"""The first cure of a generated failing cell makes it succeed, with the same result."""

import os

import pytest
from support import HAS_GPU, M
from support.advice import User, assert_alike
from support.failing import LEFTOVERS, generate

COUNT = int(os.getenv("MEMEXPLORER_FAILING", "6"))


@pytest.mark.parametrize("seed", range(COUNT))
def test_the_first_cure(limited, seed):
    k, space = limited
    computes, user = space == "host" or HAS_GPU, User(k)
    case = generate(
        seed, unit=64 * M if HAS_GPU else 6 * M, may_rewrite=computes, on_host=space == "host"
    )
    peak, expected = user.ask(f"unhindered({case.setup!r}, {case.cell!r}, xp)")
    room = int(1.1 * peak if case.rewritten is None else (case.rewritten + 2 * peak) / 3)

    user.run("mx.release('all');", *(f"{cell}\n%gpumem free cache" for cell in case.setup))
    k.run(f"%gpumem limit {user.live(space) + room}")
    for name in sorted(case.leftovers, key="traceback".__eq__):
        for cell in LEFTOVERS[name]:
            shown = user.attempt(cell.format(size=int(0.8 * room / len(case.leftovers))))
            assert shown.errors == ["ZeroDivisionError"] * (name == "traceback")

    finding, plan = user.fail(case.cell), user.plan()
    assert plan, finding.message
    if not plan.fits:  # what is in the way is the user's to drop
        assert plan.choices[0] in ("delete", "release"), finding.message
        plan = user.plan(choice="delete release")
    assert plan.fits, finding.message
    assert user.follow(plan).status == "ok"
    k.get("mx.set_limit(None) and None")
    assert_alike(expected, user.digest(), computes=computes)
    assert k.get("later()") == case.kept
