"""Eight programs that waste memory in typical ways: their set-up, their cell, and the best
peak (in arrays) and speed-up known from rewriting them by hand. `n` is the array's length."""

import random


def _equation_of_state():
    rng, names, lines = random.Random(1), ["sa", "ct", "p"], []
    for i in range(80):
        a, b, c = names[-1], rng.choice(names), rng.choice(names[:3])
        term = rng.choice(
            [f"V{i % 12} * {b}", f"{b} * {c} * V{i % 12}", f"{c} * (V{i % 12} + {b} * 0.25)"]
        )
        lines.append(f"    t{i} = {a} * 0.5 + {term}" if i else "    t0 = cp.sqrt(sa) * ct + p")
        names.append(f"t{i}")
    constants = "".join(f"V{i} = {0.01 * (i + 1):.2f}\n" for i in range(12))
    return constants, "\n".join(
        ["def density(sa, ct, p):", *lines, "    return t79 / (1 + t40 * t40)"]
    )


_CONSTANTS, _DENSITY = _equation_of_state()
_X = "x = cp.random.random(n, dtype='f4')"
PROGRAMS = {
    "named temporaries": (_X, "s = cp.sin(x)\nc = cp.cos(x)\ntotal = s + c\ny = total * 2", 1, 2.2),
    "one expression": (_X, "y = 2 * (cp.sin(x) + 1)", 1, 2.9),
    "rebinding": (_X, "x = 2 * (cp.sin(x) + 1)", 0, 3),
    "Black-Scholes": (
        "spot, strike, years = (cp.random.random(n, dtype='f4') * k + 1 for k in (30, 100, 10))",
        """def prices(xp, spot, strike, years, rate, sigma):
    root = xp.sqrt(years)
    d1 = (xp.log(spot / strike) + (rate + sigma * sigma / 2) * years) / (sigma * root)
    d2 = d1 - sigma * root

    def normal_cdf(d):
        # Abramowitz and Stegun, 26.2.17
        k = 1 / (1 + 0.2316419 * xp.abs(d))
        series = 1.781477937 + k * (-1.821255978 + k * 1.330274429)
        series = k * (0.31938153 + k * (-0.356563782 + k * series))
        tail = 0.3989422804 * xp.exp(-d * d / 2) * series
        return xp.where(d > 0, 1 - tail, tail)

    n1 = normal_cdf(d1)
    n2 = normal_cdf(d2)
    discounted = strike * xp.exp(-rate * years)
    call = spot * n1 - discounted * n2
    put = discounted * (1 - n2) - spot * (1 - n1)
    return call, put

y, put = prices(cp, spot, strike, years, 0.02, 0.3)""",
        2,
        21,
    ),
    "equation of state": (
        _CONSTANTS + "sa, ct = (cp.random.random((n // 256, 256), dtype='f4') for _ in 'ab')\n"
        "p = cp.random.random((1, 256), dtype='f4')",
        _DENSITY + "\n\ny = density(sa, ct, p)",
        1,
        21,
    ),
    "diffusion stencil": (
        "side = int(n**0.5); dt, nu, dx = 0.1, 0.5, 0.9\n"
        "u = cp.random.random((side, side), dtype='f4'); y = cp.zeros_like(u)",
        """middle = u[1:-1, 1:-1]
along = (u[2:, 1:-1] - 2 * middle + u[:-2, 1:-1]) / dx**2
across = (u[1:-1, 2:] - 2 * middle + u[1:-1, :-2]) / dx**2
y[1:-1, 1:-1] = middle + dt * nu * (along + across)""",
        3,
        3.7,
    ),
    "sum of squares": (_X + "; z = x[::-1].copy()", "y = cp.sum((x - z) ** 2)", 0.13, 1.5),
    "pairwise distances": (
        "n = n // 16; a, b = (cp.random.random((int(n**0.5), 64), dtype='f4') for _ in 'ab')",
        "y = cp.sqrt(((a[:, None] - b[None]) ** 2).sum(-1))",
        1,
        1.3,
    ),
}
