//! Records a network that tells which way a stroke runs in an image of 12 x 12: across, down,
//! falling or rising. Its weights are line detectors, which are set here and not trained.
//!
//!     cargo run --manifest-path crates/Cargo.toml --example convnet examples/burn

use std::error::Error;
use std::path::{Path, PathBuf};

use burn::backend::Capture;
use burn::module::Param;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{AdaptiveAvgPool2dConfig, MaxPool2dConfig};
use burn::nn::{Linear, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::{relu, softmax};

const LINES: [[[f32; 3]; 3]; 4] = [
    [[0., 0., 0.], [1., 1., 1.], [0., 0., 0.]],
    [[0., 1., 0.], [0., 1., 0.], [0., 1., 0.]],
    [[1., 0., 0.], [0., 1., 0.], [0., 0., 1.]],
    [[0., 0., 1.], [0., 1., 0.], [1., 0., 0.]],
];

#[derive(Module, Debug)]
struct Strokes {
    detect: Conv2d,
    join: Conv2d,
    head: Linear,
}

impl Strokes {
    fn new(device: &Device) -> Self {
        let layer = |weight: Tensor<4>| {
            let config = Conv2dConfig::new([weight.dims()[1], 4], [3, 3]);
            Conv2d {
                weight: Param::from_tensor(weight),
                bias: Some(Param::from_data([-0.5; 4], device)),
                ..config.with_padding(PaddingConfig2d::Same).init(device)
            }
        };
        let lines = Tensor::<3>::from_floats(LINES, device).unsqueeze_dim::<4>(1);
        let identity = Tensor::<2>::eye(4, device);
        Self {
            detect: layer(lines.clone() - 1.0 / 3.0),
            // This joins short pieces of one direction into longer ones.
            join: layer(identity.clone().reshape([4, 4, 1, 1]) * lines),
            head: Linear {
                weight: Param::from_tensor(identity * 8 - 2),
                bias: Some(Param::from_data([0.0; 4], device)),
            },
        }
    }

    fn forward(&self, image: Tensor<4>) -> Tensor<2> {
        let x = relu(self.detect.forward(image));
        let x = MaxPool2dConfig::new([2, 2]).init().forward(x);
        let x = relu(self.join.forward(x));
        let x = AdaptiveAvgPool2dConfig::new([1, 1]).init().forward(x);
        softmax(self.head.forward(x.flatten::<2>(1, 3)), 1)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args().nth(1).unwrap_or_default());
    let model = Strokes::new(&Device::default());
    // Burn numbers the tensors of a process, so the first capture has `t0` as its input.
    write_plain_capture(
        Strokes::new(&Device::default()),
        &folder.join("convnet.json"),
    )?;
    let path = folder.join("convnet.msgpack");
    fusion_mlir::record(path, &model, &[("batch", &[2, 16])], |model, io| {
        let image = io.input("image", "batch, 1, 12, 12")?;
        io.output("classes", model.forward(image))
    })?;
    Ok(())
}

/// The same network as Burn alone gives it: without names, and at one size.
fn write_plain_capture(model: Strokes, path: &Path) -> Result<(), Box<dyn Error>> {
    let device = Device::capture();
    let id = |tensor: burn::backend::tensor::FloatTensor<Capture>| [tensor.id()];
    let captured = device.capture_scope(|scope| {
        let image = Tensor::<2>::eye(12, &Device::default()).unsqueeze::<4>();
        let image = image.to_device(&device);
        let classes = model.to_device(&device).forward(image.clone());
        scope.complete(
            id(image.try_into_primitive::<Capture>().unwrap()),
            id(classes.try_into_primitive::<Capture>().unwrap()),
        )
    });
    let captured = captured.map_err(|error| error.to_string())?;
    let values: Vec<_> = captured.values.iter().collect();
    let document = serde_json::json!({"graph": captured.graph, "values": values});
    Ok(std::fs::write(path, format!("{document}\n"))?)
}
