//! The models that are both tested and timed.

use burn::module::{ModuleMapper, Param};
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::pool::{AdaptiveAvgPool2dConfig, MaxPool2dConfig};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::activation::{gelu, log_softmax, relu, softmax};
use burn::tensor::{Distribution, IndexingUpdateOp};
use fusion_mlir::Result;

use crate::{Case, Port};

/// Moves every parameter off its initial value, so that no scale is 1 and no mean is 0.
struct Perturb;

impl ModuleMapper for Perturb {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|x| x.random_like(Distribution::Uniform(-0.03, 0.03)) + x)
    }
}

#[derive(Module, Debug)]
struct ConvBlock {
    conv: Conv2d,
    norm: BatchNorm,
}

impl ConvBlock {
    fn new(channels: [usize; 2], stride: usize, device: &Device) -> Self {
        let conv = Conv2dConfig::new(channels, [3, 3])
            .with_stride([stride; 2])
            .with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1))
            .with_bias(false);
        Self {
            conv: conv.init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
        }
    }

    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        self.norm.forward(self.conv.forward(x))
    }
}

/// A residual network for images of 32 x 32.
#[derive(Module, Debug)]
pub struct ConvNet {
    stem: ConvBlock,
    stages: Vec<[ConvBlock; 3]>,
    head: Linear,
}

impl Case for ConvNet {
    fn new(device: &Device) -> Self {
        let stage = |[from, to]: [usize; 2], stride| {
            [([from, to], stride), ([to, to], 1), ([to, to], 1)]
                .map(|(channels, stride)| ConvBlock::new(channels, stride, device))
        };
        let model = Self {
            stem: ConvBlock::new([3, 32], 1, device),
            stages: vec![stage([32, 64], 1), stage([64, 128], 2)],
            head: LinearConfig::new(128, 10).init(device),
        };
        model.map(&mut Perturb)
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let x = relu(self.stem.forward(port.input("image", "batch, 3, 32, 32")?));
        let mut x = MaxPool2dConfig::new([2, 2]).init().forward(x);
        for [entry, first, second] in &self.stages {
            x = relu(entry.forward(x));
            x = relu(second.forward(relu(first.forward(x.clone()))) + x);
        }
        let x = AdaptiveAvgPool2dConfig::new([1, 1]).init().forward(x);
        port.output("logits", self.head.forward(x.flatten::<2>(1, 3)))
    }
}

/// A causal language model, in which token 0 is padding.
#[derive(Module, Debug)]
pub struct Transformer {
    embedding: Embedding,
    positions: PositionalEncoding,
    encoder: TransformerEncoder,
    head: Linear,
}

impl Case for Transformer {
    const FREE: &[(&str, &[usize])] = &[("batch", &[2, 8]), ("length", &[5, 64])];

    fn new(device: &Device) -> Self {
        let positions = PositionalEncodingConfig::new(128).with_max_sequence_size(256);
        let model = Self {
            embedding: EmbeddingConfig::new(256, 128).init(device),
            positions: positions.init(device),
            encoder: TransformerEncoderConfig::new(128, 512, 4, 2).init(device),
            head: LinearConfig::new(128, 256).init(device),
        };
        model.map(&mut Perturb)
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let tokens: Tensor<2, Int> = port.input("tokens", "batch, length")?;
        let [batch, length] = tokens.dims();
        let x = self.embedding.forward(tokens.clone());
        let input = TransformerEncoderInput::new(self.positions.forward(x))
            .mask_attn(generate_autoregressive_mask(
                batch,
                length,
                &tokens.device(),
            ))
            .mask_pad(tokens.equal_scalar(0));
        let logits = self.head.forward(self.encoder.forward(input));
        port.output("log_probabilities", log_softmax(logits, 2))
    }
}

/// An LSTM that labels each of `STEPS` steps.
#[derive(Module, Debug)]
pub struct Recurrent<const STEPS: usize> {
    lstm: Lstm,
    head: Linear,
}

impl<const STEPS: usize> Case for Recurrent<STEPS> {
    fn new(device: &Device) -> Self {
        Self {
            lstm: LstmConfig::new(32, 128, true).init(device),
            head: LinearConfig::new(128, 10).init(device),
        }
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let x = port.input("sequence", &format!("batch, {STEPS}, 32"))?;
        let (hidden, state) = self.lstm.forward(x, None);
        port.output("labels", softmax(self.head.forward(hidden), 2))?;
        port.output("cell", state.cell)
    }
}

/// Hashes pairs of neighbouring tokens into buckets, counts them, and scores each text.
#[derive(Module, Debug)]
pub struct Hashing {
    score: Linear,
}

impl Case for Hashing {
    fn new(device: &Device) -> Self {
        let score = LinearConfig::new(251, 4).init(device);
        Self { score }
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let tokens: Tensor<2, Int> = port.input("tokens", "batch, 512")?;
        let hidden: Tensor<2, Bool> = port.input("hidden", "batch, 512")?;
        let [batch, _] = tokens.dims();
        let valid = tokens.clone().not_equal_scalar(0) & !hidden;
        let both = valid.clone().slice(s![.., ..-1]) & valid.clone().slice(s![.., 1..]);
        let pairs = tokens.clone().slice(s![.., ..-1]) * 257 + tokens.slice(s![.., 1..]);
        let mixed = pairs
            .clone()
            .bitwise_left_shift_scalar(7)
            .bitwise_xor(pairs);
        let mixed = mixed
            .clone()
            .bitwise_right_shift_scalar(5)
            .bitwise_xor(mixed);
        let buckets = mixed.bitwise_and_scalar(0xfffff).remainder_scalar(251);
        let counts = Tensor::<2, Int>::zeros([batch, 251], &buckets.device()).scatter(
            1,
            buckets,
            both.clone().int(),
            IndexingUpdateOp::Add,
        );
        let positions = (valid.clone().int().cumsum(1) - 1).mask_fill(!valid, -1);
        port.output("positions", positions)?;
        port.output("commonest", counts.clone().argmax(1))?;
        port.output("complete", both.all_dim(1))?;
        port.output("repeats", counts.clone().greater_scalar(1).int().sum_dim(1))?;
        port.output("scores", self.score.forward(counts.float()))
    }
}

/// A step of gradient descent on a classifier of images of 28 x 28.
#[derive(Module, Debug)]
pub struct Training {
    conv: Conv2d,
    hidden: Linear,
    norm: LayerNorm,
    head: Linear,
}

impl Case for Training {
    fn new(device: &Device) -> Self {
        let conv = Conv2dConfig::new([1, 16], [4, 4]).with_stride([2, 2]);
        Self {
            conv: conv.init(device),
            hidden: LinearConfig::new(16 * 13 * 13, 128).init(device),
            norm: LayerNormConfig::new(128).init(device),
            head: LinearConfig::new(128, 10).init(device),
        }
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let image: Tensor<4> = port.input("image", "batch, 1, 28, 28")?;
        let labels: Tensor<1, Int> = port.input("labels", "batch")?;
        let (image, labels) = (port.tracked(image), port.tracked(labels));
        let mut model = port.parameters(&self)?;
        let x = relu(model.conv.forward(image)).flatten::<2>(1, 3);
        let logits = model
            .head
            .forward(gelu(model.norm.forward(model.hidden.forward(x))));
        let criterion = CrossEntropyLossConfig::new().init(&logits.device());
        // The second term has a gradient only because one of its factors is held constant.
        let pull = (fusion_mlir::detach(logits.clone()) - logits.clone()) * logits.clone();
        let loss = criterion.forward(logits, labels) + pull.mean();
        let gradients = port.gradients(&loss, &model)?;
        port.output("loss", loss)?;
        port.outputs("gradient", &gradients)?;

        descend(&mut model.conv.weight, &gradients.conv.weight);
        descend(&mut model.hidden.weight, &gradients.hidden.weight);
        descend(&mut model.norm.gamma, &gradients.norm.gamma);
        descend(&mut model.head.weight, &gradients.head.weight);
        for (bias, gradient) in [
            (&mut model.conv.bias, gradients.conv.bias),
            (&mut model.hidden.bias, gradients.hidden.bias),
            (&mut model.norm.beta, gradients.norm.beta),
            (&mut model.head.bias, gradients.head.bias),
        ] {
            if let (Some(bias), Some(gradient)) = (bias, gradient) {
                descend(bias, &gradient);
            }
        }
        port.outputs("updated", &model)
    }
}

fn descend<const D: usize>(parameter: &mut Param<Tensor<D>>, gradient: &Param<Tensor<D>>) {
    let updated = parameter.val().without_autodiff() - gradient.val() * 0.05;
    *parameter = Param::initialized(parameter.id, updated);
}
