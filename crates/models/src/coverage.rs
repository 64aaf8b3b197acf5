//! Models that exist to reach every kind of operation, size and quantisation.

use burn::backend::ops::ModuleOps;
use burn::backend::{Dispatch, DispatchTensor};
use burn::module::{Param, Quantizer};
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::{MseLoss, Reduction};
use burn::nn::*;
use burn::prelude::*;
use burn::tensor::IndexingUpdateOp::{Add, Assign};
use burn::tensor::activation::*;
use burn::tensor::module::*;
use burn::tensor::ops::*;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantStore, QuantValue, ScaleDtype};
use burn::tensor::{DType, Distribution, signal};
use fusion_mlir::Result;

use crate::{Case, Port};

/// Makes each expression an output, named by its text. It may use up the listed tensors.
macro_rules! outputs {
    ($port:ident, $tensors:tt: $($expression:expr,)*) => {
        $(outputs!(@one $port, $tensors, $expression);)*
    };
    (@one $port:ident, [$($tensor:ident),*], $expression:expr) => {{
        #[allow(unused_variables)]
        let ($($tensor,)*) = ($($tensor.clone(),)*);
        let text: String = stringify!($expression).split_whitespace().collect();
        $port.output(&text, $expression)?;
    }};
}

fn random<const D: usize>(shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    Param::from_tensor(Tensor::random(
        shape,
        Distribution::Normal(0.0, 0.5),
        device,
    ))
}

/// The methods of `Tensor`.
#[derive(Module, Debug)]
pub struct Operations {
    slopes: Param<Tensor<1>>,
}

impl Case for Operations {
    fn new(device: &Device) -> Self {
        let slopes = random([8], device);
        Self { slopes }
    }

    #[rustfmt::skip]
    fn forward(self, port: &mut Port) -> Result<()> {
        let x: Tensor<3> = port.input("x", "batch, 8, 3")?;
        let y: Tensor<3> = port.input("y", "batch, 8, 3")?;
        let n: Tensor<3, Int> = port.input("n", "batch, 8, 3")?;
        let p: Tensor<3, Bool> = port.input("p", "batch, 8, 3")?;
        let (unit, positive) = (x.clone().tanh() * 0.9, x.clone().abs() + 1.5);
        let (q, m) = (y.clone().greater_scalar(0), n.clone().remainder_scalar(3));
        let row = m.clone().slice(s![0, .., 0]).reshape([8]);
        let (slopes, device) = (self.slopes.val(), x.device());
        outputs!(port, [x, y, unit, positive, slopes]:
            x - y, x / positive, x.remainder(positive), x - 2, x / 3, x.remainder_scalar(0.7),
            -x, x.sign(), x.exp(), positive.log(), positive.log1p(), x.erf(), positive.sqrt(),
            positive.recip(), positive.powf(y), positive.powf_scalar(1.7), x.powi_scalar(5),
            x.sin(), x.cos(), unit.tan(), x.sinh(), x.cosh(), unit.asin(), unit.acos(), x.atan(),
            x.asinh(), positive.acosh(), unit.atanh(), x.atan2(y), x.hypot(y), x.round(),
            x.floor(), x.ceil(), x.trunc(), x.log().is_nan(), (x / 0).is_inf(), (x * 9).int(),
            x.cast(DType::F64), x.cast(DType::F16), x.clamp(-0.5, 1.0), x.clamp_min(0.25),
            x.clamp_max(0.25), x.greater(y), x.greater_equal(y), x.lower(y), x.lower_equal(y),
            x.greater_equal_scalar(0.5), x.lower_scalar(0.5), x.lower_equal_scalar(0.5),
            x.sum(), x.mean(), x.max(), x.min(), x.max_abs(), (unit / 9 + 1).prod(), x.sum_dim(0),
            x.sum_dims(&[0, 2]), x.mean_dim(1), x.prod_dim(2), x.max_dim(1), x.min_dim(0),
            x.max_abs_dim(1), x.argmax(1), x.argmin(2), x.max_dim_with_indices(1).1,
            x.min_dim_with_indices(1).1, x.topk(3, 1), x.argtopk(2, 1),
            x.topk_with_indices(2, 1).1, x.sort(1), x.argsort_descending(1),
            x.sort_with_indices(1).1, x.cumsum(0), x.cumprod(2), x.cummin(1), x.cummax(1),
            x.var_bias(0), x.var(1), x.median(1), x.matmul(y.transpose()), x.cross(y, 2),
            x.permute([2, 0, 1]), x.flip([0, 2]), x.unfold::<4, _>(1, 3, 2), x.repeat_dim(0, 2),
            x.slice(s![.., 1..7;-2, 1..]), x.slice_assign(s![.., 2..4], y.slice(s![.., 5..7])),
            Tensor::cat(vec![x, y], 0), x.roll_dim(3, 1), x.triu(1),
            x.pad([(1, 0), (2, 3), (0, 1)], PadMode::Constant(1.5)),
            x.pad([(0, 0), (3, 7), (2, 1)], PadMode::Reflect),
            x.pad([(2, 1), (0, 9), (4, 0)], PadMode::Edge),
            relu(x), leaky_relu(x, 0.1), prelu(x, slopes), gelu(x), sigmoid(x), log_sigmoid(x),
            hard_sigmoid(x, 0.2, 0.5), softmin(x, 1), softmax(x, 0), log_softmax(x, 2), mish(x),
            signal::rfft(x, 1, None).0, signal::rfft(x, 1, Some(16)).1,
            signal::irfft(x.slice(s![.., ..5]), y.slice(s![.., ..5]), 1, None),
            signal::irfft(x, y, 1, Some(8)),
        );
        outputs!(port, [x, y, n, m, p, q, row]:
            x.mask_fill(p, f32::NEG_INFINITY), x.mask_where(p, y), x.gather(2, m),
            x.scatter(2, m, y, Add), x.select(1, row), x.select_assign(1, row, y, Add),
            x.gather_nd::<2, 3>(row.slice(..4).reshape([4, 1]).clamp_max(0)),
            x.clone().scatter_nd(Tensor::<2, Int>::zeros([1, 1], &device), y.slice(0), Assign),
            n.equal(m), n.not_equal(m), (n - 99) / 7, (n - 99).remainder(m + 2), n.powi(m),
            n.mean_dim(1), n.float(), n.bitwise_and(m), n.bitwise_or(m), n.bitwise_not(),
            n.bitwise_or_scalar(9), n.bitwise_xor_scalar(9), n.bitwise_left_shift(m),
            n.bitwise_right_shift(m), n.matmul(m.transpose()), n.ones_like(), n.full_like(7),
            n.pad([(0, 0), (1, 2), (1, 1)], PadMode::Constant(3.0)), m.any(), m.all(), m.any_dim(2),
            p | q, p.bool_xor(q), p.float(), p.equal(q), p.flip([1]),
        );
        port.output("same", x)
    }
}

/// The functions behind `burn::nn`, and the gradient of a deformable convolution.
#[derive(Module, Debug)]
pub struct Layers {
    kernel: Param<Tensor<4>>,
    bias: Param<Tensor<1>>,
    even: Conv2d,
}

impl Case for Layers {
    fn new(device: &Device) -> Self {
        let even = Conv2dConfig::new([4, 3], [2, 4]).with_padding(PaddingConfig2d::Same);
        Self {
            kernel: random([4, 2, 3, 2], device),
            bias: random([4], device),
            even: even.init(device),
        }
    }

    #[rustfmt::skip]
    fn forward(self, port: &mut Port) -> Result<()> {
        let x: Tensor<4> = port.input("x", "batch, 4, 7, 6")?;
        let offset: Tensor<4> = port.input("offset", "batch, 24, 4, 6")?;
        let mask: Tensor<4> = port.input("mask", "batch, 12, 4, 6")?;
        let (w, b) = (self.kernel.val(), self.bias.val());
        let (line, w1) = (x.clone().flatten::<3>(2, 3), w.clone().flatten::<3>(2, 3));
        let (cube, w3) = (x.clone().unsqueeze_dim::<5>(2), w.clone().unsqueeze_dim::<5>(2));
        let grid = offset.clone().slice(s![.., ..5, .., ..2]);
        let deform = DeformConvOptions::new([2, 1], [1, 1], [1, 2], 2, 2);
        let uneven = ConvOptions::new_with_padding([2, 1], [(0, 2), (3, 1)], [1, 2], 2);
        let resize = |mode| InterpolateOptions::new(mode).with_output_size([9, 4]);
        let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let features = conv2d(x.clone(), w.clone(), None, uneven.clone());
        outputs!(port, [x, w, b, line, w1, cube, w3, grid, uneven, features]:
            self.even.forward(x), features, conv2d_weight_backward(x, w, features, uneven),
            Tensor::<4>::from_dispatch(
                Dispatch::conv2d_x_backward(raw(&x), raw(&w), raw(&features), uneven)
            ),
            conv1d(line, w1, Some(b), ConvOptions::new_with_padding([3], [(2, 5)], [2], 2)),
            conv3d(cube, w3, Some(b), ConvOptions::new([1, 2, 1], [1, 0, 1], [1; 3], 2)),
            conv_transpose1d(line, w1, None, ConvTransposeOptions::new([2], [1], [1], [1], 1)),
            conv_transpose2d(
                x, w, Some(b), ConvTransposeOptions::new([2, 1], [1, 0], [1, 0], [1, 2], 2)
            ),
            conv_transpose3d(
                cube, w3, None, ConvTransposeOptions::new([1; 3], [0; 3], [0; 3], [1; 3], 1)
            ),
            max_pool1d(line, MaxPoolOptions::new([4]).with_ceil_mode(true)),
            max_pool1d_with_indices(line, MaxPoolOptions::new([3]).with_dilation([2])).1,
            max_pool2d(x, MaxPoolOptions::new([3, 2]).with_padding_pairs([(0, 1), (1, 0)])),
            max_pool2d_with_indices(x, MaxPoolOptions::new([3, 2]).with_padding([1, 1])).1,
            avg_pool1d(line, AvgPoolOptions::new([4]).with_padding([2])),
            avg_pool2d(
                x, AvgPoolOptions::new([3, 3]).with_padding([1, 1]).with_count_include_pad(false)
            ),
            adaptive_avg_pool1d(line, 5), adaptive_avg_pool2d(x, [3, 4]),
            adaptive_avg_pool3d(cube, [1, 2, 4]),
            unfold4d(x, [2, 3], UnfoldOptions::new([2, 1], [1, 0], [1, 2])),
            interpolate(x, resize(InterpolateMode::Nearest)),
            interpolate(x, resize(InterpolateMode::Bilinear).with_align_corners(false)),
            interpolate(x, resize(InterpolateMode::Bicubic)),
            interpolate(x, resize(InterpolateMode::Lanczos3)),
            x.grid_sample_2d(grid, GridSampleOptions::new(InterpolateMode::Bilinear)),
            attention(x.clone(), x.clone().cos(), x, None, None, causal),
        );
        // With whole offsets, samples lie exactly on the pixels and on the edge of the image.
        for (name, offset) in [("deformed", offset.clone() * 2), ("whole", offset.round())] {
            let (mask, bias) = (Some(mask.clone()), Some(b.clone()));
            let y = deform_conv2d(
                x.clone(), offset.clone(), w.clone(), mask.clone(), bias.clone(), deform.clone(),
            );
            let found = Dispatch::deform_conv2d_backward(
                raw(&x), raw(&offset), raw(&w), mask.as_ref().map(raw), bias.as_ref().map(raw),
                raw(&y.clone().sin()), deform.clone(),
            );
            port.output(name, y)?;
            let all = [found.x_grad, found.offset_grad, found.weight_grad];
            for (position, gradient) in all.into_iter().chain(found.mask_grad).enumerate() {
                port.output(&format!("{name} {position}"), Tensor::<4>::from_dispatch(gradient))?;
            }
            if let Some(gradient) = found.bias_grad {
                port.output(&format!("{name} bias"), Tensor::<1>::from_dispatch(gradient))?;
            }
        }
        let offset = mask.repeat_dim(1, 2);
        port.output("unmasked", deform_conv2d(x, offset, w, None, None, deform))
    }
}

fn raw<const D: usize>(tensor: &Tensor<D>) -> DispatchTensor {
    tensor.clone().into_dispatch()
}

/// The CTC loss and its gradient. Capture spells it out step by step.
#[derive(Module, Debug)]
pub struct Ctc {
    logits: Param<Tensor<3>>,
}

impl Case for Ctc {
    const FREE: &[(&str, &[usize])] = &[];

    fn new(device: &Device) -> Self {
        let logits = random([7, 4, 5], device);
        Self { logits }
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let targets: Tensor<2, Int> = port.input("targets", "4, 3")?;
        let steps: Tensor<1, Int> = port.input("input_lengths", "4")?;
        let lengths: Tensor<1, Int> = port.input("target_lengths", "4")?;
        let model = port.parameters(&self)?;
        let [steps, lengths] = [steps, lengths].map(|tensor| port.tracked(tensor));
        let log_probs = log_softmax(model.logits.val(), 2);
        let loss = ctc_loss(log_probs, port.tracked(targets), steps, lengths, 0);
        let gradients = port.gradients(&loss.clone().sum(), &model)?;
        port.output("loss", loss)?;
        port.outputs("gradient", &gradients)
    }
}

/// Numbers that a model works out from the sizes of its input.
#[derive(Module, Debug)]
pub struct FreeSizes {
    conv: Conv2d,
    same: Conv2d,
}

impl Case for FreeSizes {
    const FREE: &[(&str, &[usize])] = &[
        ("batch", &[2, 3]),
        ("height", &[6, 30]),
        ("width", &[5, 18]),
    ];

    fn new(device: &Device) -> Self {
        let conv = Conv2dConfig::new([2, 4], [3, 3]).with_stride([2, 2]);
        let same = Conv2dConfig::new([2, 2], [3, 4]).with_stride([2, 3]);
        Self {
            conv: conv.init(device),
            same: same.with_padding(PaddingConfig2d::Same).init(device),
        }
    }

    #[rustfmt::skip]
    fn forward(self, port: &mut Port) -> Result<()> {
        let x: Tensor<4> = port.input("x", "batch, 2, height, width")?;
        let y = self.conv.forward(x.clone());
        port.output("same", self.same.forward(self.same.forward(x.clone())))?;
        let row: Tensor<1> = port.input("row", "height + 2 * width")?;
        let ([n, _, h, w], [_, _, rows, columns]) = (x.dims(), y.dims());
        let device = x.device();
        let doubled = InterpolateOptions::new(InterpolateMode::Nearest)
            .with_output_size([2 * rows, 2 * columns]);
        outputs!(port, [x, y, row]:
            row.narrow(0, h, 2 * w), x.slice(s![.., .., ..16]), x.slice(s![.., .., ..h - h % 3]),
            x.pad([(0, 0), (0, 0), (0, h.next_multiple_of(4) - h), (0, 3 * w / 2)], PadMode::Edge),
            x.sum_dim(0) / n as f32, x.sum() * (0.1 / (n * h * w) as f64), x / (w as f32).sqrt(),
            x * (h as f32 / (h - 1) as f32), x + (w as f64).ln(), x.var(2), x.clamp_max(h as f32 / 9.0),
            y.sum() / (rows * columns) as f32, y.flatten::<2>(1, 3),
            y.reshape([n, 4, rows * columns]).swap_dims(1, 2).reshape([n, rows, columns, 4]),
            x.slice(s![.., .., 1..h - 1, w - 1..]), x.slice(s![.., .., ..h / 2]),
            x.chunk(2, 3).remove(1), x.repeat_dim(1, w), x.triu(1), interpolate(y, doubled),
            x.pad([(0, 0), (0, 0), (0, w), (h + 1, 0)], PadMode::Constant(n as f32)),
            MseLoss::new().forward(x.clone(), x.zeros_like(), Reduction::Mean),
            Tensor::<1, Int>::arange_step(3..3 + 2 * h as i64, 2, &device) * w as i32,
            Tensor::<1>::from_floats([1.0 / w as f32], &device),
            Tensor::<2>::full([h + w, n], (h * w) as f32, &device),
        );
        Ok(())
    }
}

/// Bounds on a size that lie outside its examples, and paths that Burn takes only at some sizes.
#[derive(Module, Debug)]
pub struct Clamps {
    matrix: Param<Tensor<3>>,
}

impl Case for Clamps {
    const FREE: &[(&str, &[usize])] = &[("batch", &[2, 8]), ("length", &[6, 19])];

    fn new(device: &Device) -> Self {
        let matrix = random([1, 2, 3], device);
        Self { matrix }
    }

    #[rustfmt::skip]
    fn forward(self, port: &mut Port) -> Result<()> {
        let x: Tensor<3> = port.input("x", "batch, length, 2")?;
        let n = x.dims()[1];
        let pool = AvgPoolOptions::new([3]).with_padding([1]).with_ceil_mode(true);
        outputs!(port, [x]:
            x.slice(s![.., ..512]), x.slice(s![.., n.saturating_sub(100)..]), x * n.min(300) as f32,
            x / n.max(4) as f32, x.matmul(self.matrix.val()), avg_pool1d(x.swap_dims(1, 2), pool),
        );
        Ok(())
    }
}

/// Other operations or numbers beyond bounds that lie outside the examples.
#[derive(Module, Debug)]
pub struct Branches {
    scale: Param<Tensor<1>>,
}

impl Case for Branches {
    const FREE: &[(&str, &[usize])] = &[("batch", &[2, 8]), ("length", &[6, 19])];

    fn new(device: &Device) -> Self {
        let scale = random([1], device);
        Self { scale }
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let x: Tensor<1> = port.input("x", "batch")?;
        let y: Tensor<1> = port.input("y", "length")?;
        let ([batch], [length]) = (x.dims(), y.dims());
        let x = if (2..=700).contains(&batch) {
            x.sin()
        } else {
            x.cos()
        };
        port.output("branch", x * self.scale.val())?;
        port.output("jump", y * if length > 512 { 256 } else { length } as f32)
    }
}

/// A layer for each kind of quantised weight, and activations that are quantised the same way.
#[derive(Module, Debug)]
pub struct Quantised {
    layers: Vec<Linear>,
}

fn schemes() -> [QuantScheme; 8] {
    let of = |value| {
        QuantScheme::default()
            .with_store(QuantStore::Native)
            .with_value(value)
    };
    [
        of(QuantValue::Q8F),
        of(QuantValue::Q4F),
        of(QuantValue::Q8S).per_block([16], ScaleDtype::F32),
        of(QuantValue::Q4S).per_block([8], ScaleDtype::F16),
        of(QuantValue::Q4S).per_block([2, 4], ScaleDtype::BF16),
        of(QuantValue::Q2S).per_tensor(ScaleDtype::F16),
        of(QuantValue::Q8S).per_block([8], ScaleDtype::UE8M0),
        of(QuantValue::Q4S)
            .per_block([16], ScaleDtype::UE4M3)
            .per_tensor(ScaleDtype::F32),
    ]
}

impl Case for Quantised {
    const FREE: &[(&str, &[usize])] = &[("batch", &[2, 8]), ("length", &[3, 32])];

    fn new(device: &Device) -> Self {
        let layer = |scheme| {
            let plain = LinearConfig::new(32, 48).init(device);
            let mut quantizer = Quantizer::new(Calibration::MinMax, scheme);
            let weight = plain.weight.quantize_weights(&mut quantizer);
            Linear { weight, ..plain }
        };
        let layers = schemes().map(layer).into();
        Self { layers }
    }

    fn forward(self, port: &mut Port) -> Result<()> {
        let x: Tensor<3> = port.input("x", "batch, length, 32")?;
        let table: Tensor<2> = port.input("table", "6, 32")?;
        for (position, (layer, scheme)) in self.layers.iter().zip(schemes()).enumerate() {
            port.output(&format!("weights {position}"), layer.forward(x.clone()))?;
            let rounded = fusion_mlir::fake_quantize(table.clone(), &scheme);
            port.output(&format!("activations {position}"), rounded)?;
        }
        Ok(())
    }
}
