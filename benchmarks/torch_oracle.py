"""Checks results against PyTorch's in higher precision, on the device that holds them."""


def widened(x):
    if not x.is_floating_point():
        return x
    return x.float() if x.element_size() < 4 else x.double()


def check(name, results, expected, tolerance):
    for got, wanted in zip(results, expected, strict=True):
        if got.shape != wanted.shape:
            raise AssertionError(f"{name} gave shape {got.shape}, not {wanted.shape}")
        error = (got.double() - wanted.double()).abs().max()
        if not error <= tolerance * wanted.abs().max():
            raise AssertionError(f"{name} is off by {error:.3g}")
