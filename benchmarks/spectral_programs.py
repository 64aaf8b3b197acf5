"""Whole programs with complex numbers and FFTs, each with a function that makes its arguments."""

import numpy as np

from examples.turbulence import evolve, problem


def mel_spectrogram(signal, filters):
    """Log-mel features of speech: windows of 25 ms every 10 ms at 16 kHz, padded to 512."""
    emphasised = signal[1:] - 0.97 * signal[:-1]
    starts = np.arange(0, len(emphasised) - 400, 160)
    frames = emphasised[starts[:, None] + np.arange(400)] * np.hanning(400)
    power = np.abs(np.fft.rfft(frames, 512)) ** 2
    return 10 * np.log10(power @ filters.T + 1e-10)


def _speech(rng, seconds=60, bands=80):
    edges = 700 * np.expm1(np.linspace(0, np.log1p(8000 / 700), bands + 2))[:, None]
    hertz, widths = np.fft.rfftfreq(512, 1 / 16_000), np.diff(edges, axis=0)
    slopes = (hertz - edges[:-2]) / widths[:-1], (edges[2:] - hertz) / widths[1:]
    return rng.normal(size=16_000 * seconds), np.maximum(np.minimum(*slopes), 0)


def split_step(field, dt, dz):
    """A pulse in an optical fibre: 200 steps of the nonlinear Schrödinger equation."""
    frequencies = 2 * np.pi * np.fft.fftfreq(len(field), dt)
    dispersion = np.exp(-0.5j * frequencies**2 * dz)
    for _ in range(200):
        field = np.fft.ifft(dispersion * np.fft.fft(field))
        field = field * np.exp(1j * np.abs(field) ** 2 * dz)
    return np.abs(field) ** 2


def _soliton(rng, n=8192):
    t = np.linspace(-20, 20, n, endpoint=False)
    return 2 / np.cosh(t) + 1e-3j * rng.normal(size=n), 40 / n, 1e-3


def _split_step_for_jax(field, dt, dz):
    import jax
    import jax.numpy as jnp

    dispersion = jnp.exp(-0.5j * (2 * np.pi * jnp.fft.fftfreq(len(field), dt)) ** 2 * dz)

    def step(_, field):
        field = jnp.fft.ifft(dispersion * jnp.fft.fft(field))
        return field * jnp.exp(1j * jnp.abs(field) ** 2 * dz)

    return jnp.abs(jax.lax.fori_loop(0, 200, step, field)) ** 2


FOR_JAX = {split_step: _split_step_for_jax}

PROGRAMS = {
    "turbulence": (evolve, lambda rng: problem()),
    "mel_spectrogram": (mel_spectrogram, _speech),
    "split_step": (split_step, _soliton),
}
