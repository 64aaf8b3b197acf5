use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::{relu, softmax};

#[derive(Module, Debug)]
struct Classifier {
    hidden: Linear,
    last: Linear,
}

impl Classifier {
    fn forward(&self, pixels: Tensor<2>) -> Tensor<2> {
        softmax(self.last.forward(relu(self.hidden.forward(pixels))), 1)
    }
}

fn main() -> fusion_mlir::Result<()> {
    let device = Device::default();
    let model = Classifier {
        hidden: LinearConfig::new(784, 64).init(&device),
        last: LinearConfig::new(64, 10).init(&device),
    };

    fusion_mlir::record(
        "model.msgpack",
        &model,
        &[("batch", &[2, 16])],
        |model, io| {
            let pixels = io.input("pixels", "batch, 784")?;
            io.output("classes", model.forward(pixels))
        },
    )
}
