"""`%gpumem fix` and `%gpumem apply`, in a real kernel."""

import pytest

pytestmark = pytest.mark.host
GUARD = 'assert type(x) is np.ndarray, "the in-place steps need plain arrays"'
FIXED = f"{GUARD}\ny = np.sin(x)\ny = np.exp(y, out=y)"


@pytest.fixture(autouse=True)
def data(kernel):
    kernel.run("x = np.ones(M)")


def applied(kernel, number=1):
    (payload,) = kernel.run(f"%gpumem apply {number}").payload
    return payload["text"]


@pytest.mark.parametrize("top", ["", "%%gpumem\n%%time\n", "%%gpumem\r\nhere = %pwd\r\n"])
def test_fix_and_apply(kernel, top):
    kernel.run(top + "y = np.exp(np.sin(x))")
    assert "peak 16 MiB → 8 MiB" in kernel.run("%gpumem fix").text
    assert applied(kernel) == top + FIXED.replace("\n", "\r\n" if "\r" in top else "\n")
    assert "no rewrite 9" in kernel.attempt("%gpumem apply 9").stderr


def test_apply_follows_the_list_just_shown_and_no_older_one(kernel):
    first = kernel.run("y = np.exp(np.sin(x))").count
    kernel.run("z = np.exp(np.cos(x))")
    kernel.run(f"%gpumem fix {first}")
    assert applied(kernel) == FIXED
    kernel.run("w = np.exp(np.tan(x))")
    assert applied(kernel).endswith("\nw = np.tan(x)\nw = np.exp(w, out=w)")


def test_a_choice_has_its_own_number(kernel):
    kernel.run("x = np.exp(np.sin(x))")
    assert "%gpumem apply 2" in kernel.run("%gpumem fix").text
    assert "out=x" not in applied(kernel)
    assert "np.sin(x, out=x)" in applied(kernel, 2)


def test_a_plan_for_two_cells_is_applied_one_at_a_time(kernel):
    kernel.run("def f(v):\n    return np.exp(np.sin(v))")
    kernel.run("s = f(x[:9])")
    kernel.run("p = np.cumsum(x)\nq = np.cumsum(p)\ny = f(q)")
    assert applied(kernel).startswith("def f(v):")
    assert "del p" in applied(kernel)
