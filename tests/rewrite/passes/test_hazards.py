"""Notebooks that once got a harmful plan, from hazards.txt."""

from pathlib import Path

import pytest
from support.promise import DATA

pytestmark = [pytest.mark.host, pytest.mark.long]
_, *CASES = Path(__file__).with_name("hazards.txt").read_text().split("=== ")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.partition(" | ")[0])
def test_no_plan_does_harm(promise, case):
    head, _, body = case.strip().partition("\n")
    _, look, routes, outcome = head.split(" | ")
    body, _, later = body.replace("DATA", DATA).partition("\n--- later\n")
    offers = promise.kept(body.split("\n---\n"), look, later, [*routes.split(), "unread"])
    assert offers or outcome == "refused"
