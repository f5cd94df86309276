"""Guards leave out what the code proves, and stand above the attributes that they are not about."""

import numpy as np
import pytest

pytestmark = pytest.mark.host


@pytest.fixture
def xp():
    return np


def guard_of(made):
    made.fix("reuse")
    assert "out=" in made.code
    return "".join(made.code.partition("assert ")[2].partition(" need")[:1])


@pytest.mark.parametrize(
    ("first", "is_proved"),
    [
        ("k = 2 * np.pi / len(v)", True),
        ("k = 1 / v.shape[0]", True),
        ("k = SCALE / 2", False),
        ("k = a / 2", False),
        ("k = np.float32(2)", False),
        ("k = 2.0 if len(v) else v", False),
    ],
)
def test_a_number_needs_no_guard_where_the_code_proves_it(case, first, is_proved):
    function = f"def f(v):\n    {first}\n    return np.exp(np.sin(v) * k)"
    assert ("np.ndim(" not in guard_of(case("y = f(x)", "SCALE = 3", function))) == is_proved


def test_slices_of_one_array_are_guarded_by_that_array(case):
    function = "def f(v):\n    s = v[1:]\n    t = v[:-1]\n"
    made = case("y = f(x)", f"{function}    return np.exp(np.sin(s) + t)")
    assert guard_of(made).count("type(") == 1
    assert not made.then("y = f(np.ma.masked_less(x, 1))")


def test_an_attribute_is_set_once_and_its_guard_goes_up(case):
    made = case(
        "layer.forward()",
        "class Layer:\n    def forward(self):\n        self.calls = 1\n"
        "        self.out = np.exp(np.sin(self.v) + 1)\n"
        "layer = Layer()\nlayer.v = x",
        after=["y = layer.out\ndel layer"],
    )
    made.fix("reuse")
    assert [line.strip() for line in made.code.split("\n")[2:7]] == [
        'assert type(self.v) is np.ndarray, "the in-place steps need plain arrays"',
        "self.calls = 1",
        "result = np.sin(self.v)",
        "result += 1",
        "self.out = np.exp(result, out=result)",
    ]
