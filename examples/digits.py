"""Trains a small convolutional network on scikit-learn's digits, with `fm.value_and_grad`."""

import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import fusion_mlir as fm

EPOCHS, BATCH, MOMENTUM = 20, 64, 0.9


def initial_weights(rng):
    def layer(outputs, *inputs):
        weight = rng.normal(0, np.sqrt(2 / np.prod(inputs)), (outputs, *inputs))
        return weight.astype(np.float32), np.zeros(outputs, np.float32)

    return [*layer(16, 1, 3, 3), *layer(32, 16, 3, 3), *layer(10, 32 * 4 * 4)]


def logits(weights, images):
    first, first_bias, second, second_bias, dense, dense_bias = weights
    x = fm.ops.relu(fm.ops.conv2d(images, first, first_bias, padding=1))
    x = fm.ops.relu(fm.ops.conv2d(x, second, second_bias, padding=1))
    x = fm.ops.max_pool2d(x, 2)
    return x.reshape(len(x), -1) @ dense.T + dense_bias


def loss(weights, images, labels):
    z = logits(weights, images)
    z = z - z.max(axis=1, keepdims=True)
    log_probabilities = z - np.log(np.exp(z).sum(axis=1, keepdims=True))
    return -(log_probabilities * (labels[:, None] == np.arange(10))).sum(axis=1).mean()


@fm.jit
def step(weights, velocities, images, labels, rate):
    value, gradients = fm.value_and_grad(loss)(weights, images, labels)
    velocities = [MOMENTUM * v + g for v, g in zip(velocities, gradients, strict=True)]
    return [w - rate * v for w, v in zip(weights, velocities, strict=True)], velocities, value


def train():
    """Gives the accuracy on the quarter of the images that was held out."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    images, test_images, labels, test_labels = train_test_split(
        images, digits.target, test_size=0.25, random_state=0
    )
    rng = np.random.default_rng(0)
    weights = initial_weights(rng)
    velocities = [np.zeros_like(w) for w in weights]
    for epoch in range(EPOCHS):
        rate, start = 0.05 * (1 - epoch / EPOCHS), time.perf_counter()
        batches = rng.permutation(len(images))[: len(images) // BATCH * BATCH].reshape(-1, BATCH)
        for rows in batches:
            weights, velocities, value = step(weights, velocities, images[rows], labels[rows], rate)
        each = (time.perf_counter() - start) / len(batches)
        print(f"epoch {epoch + 1:2}: loss {value:.4f}, {each * 1e3:.2f} ms a step")
    return (fm.jit(logits)(weights, test_images).argmax(axis=1) == test_labels).mean()


if __name__ == "__main__":
    print(f"held-out accuracy: {train():.1%}")
