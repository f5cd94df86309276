"""One click on each of ten programs from ten fields, written with no thought of memory.

python benchmarks/varied.py [NAME ...]
"""

import sys

from clicking import main

# For each: its functions, its inputs, its cell, and what to compare besides the result.
PROGRAMS = {
    "beamforming": (
        """
def beam_power(signals, positions, angles, wavelength):
    phase = 2 * np.pi * positions[None, :] * np.sin(angles)[:, None] / wavelength
    steering = np.exp(-1j * phase)
    beams = steering.conj() @ signals
    power = (np.abs(beams) ** 2).mean(axis=1)
    return 10 * np.log10(power / power.max())
""",
        "s, p, a = R(64, 8192) + 1j * R(64, 8192), R(64), xp.linspace(-1.5, 1.5, 4096)",
        "result = beam_power(s, p, a, 0.2)",
        "",
    ),
    "interpolation": (
        """
def inverse_distance(gx, gy, sx, sy, values, power=2):
    dx = gx.ravel()[:, None] - sx
    dy = gy.ravel()[:, None] - sy
    weights = 1.0 / (np.hypot(dx, dy) ** power + 1e-12)
    weights /= weights.sum(axis=1, keepdims=True)
    return (weights @ values).reshape(gx.shape)
""",
        "gx, gy, sx, sy, v = R(256, 256), R(256, 256), R(600), R(600), R(600)",
        "result = inverse_distance(gx, gy, sx, sy, v)",
        "",
    ),
    "ising": (
        """
def energy_and_magnetisation(spins, coupling, field):
    neighbours = (np.roll(spins, 1, axis=1) + np.roll(spins, -1, axis=1)
                  + np.roll(spins, 1, axis=2) + np.roll(spins, -1, axis=2))
    local = -0.5 * coupling * spins * neighbours - field * spins
    return local.mean(axis=(1, 2)), spins.mean(axis=(1, 2))
""",
        "spins = xp.where(R(512, 256, 256, t='f4') > 0.5, 1, -1).astype('f4')",
        "result = energy_and_magnetisation(spins, 1.0, 0.1)",
        "",
    ),
    "colour": (
        """
def to_lightness(rgb):
    c = rgb.astype(np.float32) / 255
    linear = np.where(c > 0.04045, ((c + 0.055) / 1.055) ** 2.4, c / 12.92)
    y = 0.2126 * linear[..., 0] + 0.7152 * linear[..., 1] + 0.0722 * linear[..., 2]
    f = np.where(y > 0.008856, np.cbrt(y), 7.787 * y + 16 / 116)
    return 116 * f - 16
""",
        "image = (R(4096, 4096, 3, t='f4') * 255).astype('u1')",
        "result = to_lightness(image)",
        "",
    ),
    "factorisation": (
        """
def nmf(V, W, H, steps):
    for _ in range(steps):
        H *= (W.T @ (V / (W @ H + 1e-9))) / W.sum(axis=0)[:, None]
        W *= ((V / (W @ H + 1e-9)) @ H.T) / H.sum(axis=1)
    return np.linalg.norm(V - W @ H)
""",
        "V, W, H = R(8192, 4096), R(8192, 16), R(16, 4096)",
        "result = nmf(V, W, H, 3)",
        "W H",
    ),
    "genotypes": (
        "",
        "G, trait = (R(4000, 20000, t='f4') * 3).astype('i1'), R(4000, t='f4')",
        """dosage = G.astype('float32')
centred = dosage - dosage.mean(axis=0)
scaled = centred / centred.std(axis=0)
t = (trait - trait.mean()) / trait.std()
r = (scaled * t[:, None]).mean(axis=0)
result = r * xp.sqrt((len(t) - 2) / (1 - r**2))""",
        "",
    ),
    "periodogram": (
        """
def lomb_scargle(t, y, omega):
    wt = np.outer(omega, t)
    tau = np.arctan2(np.sin(2 * wt).sum(1), np.cos(2 * wt).sum(1)) / 2
    c = np.cos(wt - tau[:, None])
    s = np.sin(wt - tau[:, None])
    y = y - y.mean()
    return 0.5 * ((c @ y) ** 2 / (c * c).sum(1) + (s @ y) ** 2 / (s * s).sum(1))
""",
        "t, y, omega = R(2000) * 100, R(2000), xp.linspace(0.1, 5, 16000)",
        "result = lomb_scargle(t, y, omega)",
        "",
    ),
    "shallow_water": (
        """
class Basin:
    def __init__(self, h, u, v):
        self.h, self.u, self.v = h, u, v
        self.g, self.dt, self.dx = 9.81, 0.001, 1.0

    def step(self):
        h, u, v, k = self.h, self.u, self.v, self.dt / self.dx
        u[:, 1:-1] -= self.g * k * (h[:, 1:] - h[:, :-1])
        v[1:-1, :] -= self.g * k * (h[1:, :] - h[:-1, :])
        self.h -= k * 10.0 * ((u[:, 1:] - u[:, :-1]) + (v[1:, :] - v[:-1, :]))
""",
        "h, u, v = R(4096, 4096), R(4096, 4097), R(4097, 4096)\nbasin = Basin(h, u, v)",
        "for _ in range(5):\n    basin.step()\nresult = (basin.h**2).sum()",
        "h u v",
    ),
    "spheres": (
        """
def depth_map(rays, centres, radii):
    b = rays @ centres.T
    disc = b**2 - ((centres**2).sum(axis=1) - radii**2)
    hit = disc > 0
    t = np.where(hit, b - np.sqrt(np.maximum(disc, 0)), np.inf)
    t[t < 0] = np.inf
    return t.min(axis=1), hit.sum(axis=1)
""",
        "rays, centres, radii = R(2**18, 3) / 1.7, R(128, 3) * 9, R(128) * 6",
        "result = depth_map(rays, centres, radii)",
        "",
    ),
    "portfolio": (
        """
def risk(prices, weights):
    returns = np.diff(np.log(prices), axis=1)
    path = np.exp(np.cumsum(returns, axis=1))
    excess = returns - returns.mean(axis=1, keepdims=True)
    downside = np.sqrt((np.minimum(excess, 0) ** 2).mean(axis=1))
    return weights @ path[:, -1], downside, path.min(axis=1)
""",
        "prices, weights = 100 + R(16384, 2048), R(16384)",
        "result = risk(prices, weights)",
        "",
    ),
}

if __name__ == "__main__":
    main(
        {
            name: (f"import LIBRARY as np\n{code}", *rest)
            for name, (code, *rest) in PROGRAMS.items()
        },
        sys.argv[1:],
    )
