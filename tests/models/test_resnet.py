"""ResNet-18 against the same network in PyTorch. The weights are downloaded by name."""

import numpy as np
import pytest

pytestmark = pytest.mark.thorough


def torch_resnet(weights, images):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    w = {name: torch.from_numpy(array) for name, array in weights.items()}

    def norm(x, name):
        statistics = w[f"{name}.running_mean"], w[f"{name}.running_var"]
        return functional.batch_norm(x, *statistics, w[f"{name}.weight"], w[f"{name}.bias"])

    x = norm(functional.conv2d(torch.from_numpy(images), w["conv1.weight"], None, 2, 3), "bn1")
    x = functional.max_pool2d(x.relu(), 3, 2, 1)
    for name in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        shrinks = f"{name}.downsample.0.weight" in w
        y = functional.conv2d(x, w[f"{name}.conv1.weight"], None, 2 if shrinks else 1, 1)
        y = functional.conv2d(norm(y, f"{name}.bn1").relu(), w[f"{name}.conv2.weight"], None, 1, 1)
        if shrinks:
            x = functional.conv2d(x, w[f"{name}.downsample.0.weight"], None, 2)
            x = norm(x, f"{name}.downsample.1")
        x = (x + norm(y, f"{name}.bn2")).relu()
    return functional.linear(x.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()


def test_logits_agree_with_pytorch():
    pytest.importorskip("huggingface_hub")
    resnet = pytest.importorskip("resnet")
    weights = resnet.load()
    images = np.random.default_rng(0).standard_normal((2, 3, 224, 224), dtype=np.float32)
    expected = torch_resnet(weights, images)
    np.testing.assert_allclose(resnet.compiled(weights)(images), expected, rtol=0, atol=1e-4)
