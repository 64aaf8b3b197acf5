"""Two-dimensional turbulence in a periodic box, by a pseudo-spectral method on the vorticity."""

import numpy as np

VISCOSITY = 1e-3


def evolve(vorticity, dt, steps=20):
    """Heun's method, with the viscous decay integrated exactly."""
    n = len(vorticity)
    kx, ky = np.fft.fftfreq(n, 1 / n)[:, None], np.fft.rfftfreq(n, 1 / n)
    squared = kx**2 + ky**2
    inverse = 1 / np.where(squared == 0, 1, squared)
    kept = (abs(kx) < n / 3) & (ky < n / 3)  # The two-thirds rule against aliasing.
    decay = np.exp(-VISCOSITY * squared * dt)

    def advection(w):
        stream = w * inverse
        spectra = np.stack([1j * ky * stream, -1j * kx * stream, 1j * kx * w, 1j * ky * w])
        u, v, along_x, along_y = np.fft.irfft2(spectra, (n, n))
        return -np.fft.rfft2(u * along_x + v * along_y) * kept

    w = np.fft.rfft2(vorticity)
    for _ in range(steps):
        slope = advection(w)
        guess = (w + dt * slope) * decay
        w = (w + dt / 2 * slope) * decay + dt / 2 * advection(guess)
    return np.fft.irfft2(w, (n, n))


def problem(n=256):
    """Two shear layers, slightly disturbed."""
    x = np.linspace(0, 2 * np.pi, n, endpoint=False)
    layers = np.exp(-(((x - np.pi / 2) * 4) ** 2)) - np.exp(-(((x - 3 * np.pi / 2) * 4) ** 2))
    return 4 * layers + 0.1 * np.cos(2 * x)[:, None], 1 / n


if __name__ == "__main__":
    from comparison import compare

    def enstrophy(vorticity, dt, steps):
        return (evolve(vorticity, dt, steps) ** 2).mean() / 2

    print(f"enstrophy: {compare(enstrophy, problem(), steps=20):.6f}")
