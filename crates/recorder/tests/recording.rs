//! What `record` says when it cannot record, and what it leaves alone.

use std::fs;
use std::path::PathBuf;

use burn::nn::{BatchNormConfig, Dropout, DropoutConfig, Identity, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::quantization::QuantScheme;
use fusion_mlir::{Io, Result, record};

type Free = &'static [(&'static str, &'static [usize])];

const BATCH: Free = &[("batch", &[2, 3])];

fn file(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

#[track_caller]
fn assert_fails(free: Free, expected: &str, forward: impl Fn(&mut Io) -> Result<()>) {
    let path = file(&format!("{}", std::panic::Location::caller().line()));
    fs::write(&path, "earlier").unwrap();
    let error = record(&path, &Identity::new(), free, |_, io| forward(io)).unwrap_err();
    assert!(error.to_string().contains(expected), "{error}");
    assert_eq!(fs::read(path).unwrap(), b"earlier");
}

fn input(io: &mut Io) -> Result<Tensor<2>> {
    io.input("x", "batch, 4")
}

fn negate(io: &mut Io) -> Result<()> {
    let x = input(io)?;
    io.output("y", -x)
}

#[test]
fn bad_sizes() {
    assert_fails(&[], "`batch` is neither a number nor a free size", negate);
    assert_fails(&[("batch", &[2, 2])], "two different examples", negate);
    assert_fails(&[("batch", &[0, 2])], "two different examples", negate);
    assert_fails(&[("2b", &[2, 3])], "cannot name a size", negate);
    assert_fails(&[("n", &[2, 3]), ("n", &[2, 3])], "twice", negate);
    let spare: Free = &[("batch", &[2, 3]), ("n", &[2, 3])];
    assert_fails(spare, "no input has the free size `n`", negate);
}

#[test]
fn bad_inputs_and_outputs() {
    assert_fails(BATCH, "no output", |io| input(io).map(drop));
    assert_fails(BATCH, "`batch +` is neither", |io| {
        io.input::<1, Float>("x", "batch +").map(drop)
    });
    assert_fails(BATCH, "the whole size of an axis", |io| {
        let x: Tensor<1> = io.input("x", "2 * batch")?;
        io.output("y", x)
    });
    assert_fails(BATCH, "rank 3", |io| {
        io.input::<3, Float>("x", "batch, 4").map(drop)
    });
    assert_fails(BATCH, "`x` names two", |io| {
        let x = input(io)?;
        io.output("x", -x)
    });
    assert_fails(&[], "`y` is not on the capture device", |io| {
        io.output("y", Tensor::<1>::ones([1], &Device::flex()))
    });
}

#[test]
fn panics_of_burn_come_with_advice() {
    assert_fails(BATCH, "nothing may read a tensor", |io| {
        input(io)?.into_data();
        Ok(())
    });
    assert_fails(BATCH, "io.gradients", |io| {
        input(io)?.autodiff().require_grad().sum().backward();
        Ok(())
    });
    assert_fails(BATCH, "fake_quantize", |io| {
        let x = input(io)?.quantize_dynamic(&QuantScheme::default());
        io.output("y", x)
    });
    assert_fails(BATCH, "to_device(io.device())", |io| {
        let x = input(io)? + Tensor::ones([1, 4], &Device::flex());
        io.output("y", x)
    });
}

#[test]
fn mixed_tensors_come_with_advice() {
    let outside = LinearConfig::new(4, 4).init(&Device::flex());
    assert_fails(BATCH, "the model that the closure is given", |io| {
        let y = outside.forward(input(io)?);
        io.output("y", y)
    });
    assert_fails(BATCH, "Use `cast`", |io| {
        let y = input(io)? + io.input_as("half", "1, 4", DType::F16)?;
        io.output("y", y)
    });
}

#[test]
fn a_size_may_not_decide_the_operations() {
    assert_fails(BATCH, "operations become", |io| {
        let rows = input(io)?.iter_dim(0).collect();
        io.output("y", Tensor::cat(rows, 1))
    });
    assert_fails(BATCH, "batch = 4, operation 1 (Exp) becomes", |io| {
        let x = input(io)?;
        io.output("y", if x.dims()[0] < 4 { x.exp() } else { x.log() })
    });
    assert_fails(BATCH, "give five examples", |io| {
        assert!(input(io)?.dims()[0] < 4);
        io.output("y", Tensor::<1>::ones([1], io.device()))
    });
}

#[test]
fn further_sizes_keep_the_examples_divisor() {
    let mut seen = Vec::new();
    let free: Free = &[("batch", &[32, 64])];
    record(file("divisor"), &Identity::new(), free, |_, io| {
        let x = input(io)?;
        seen.push(x.dims()[0]);
        io.output("y", x)
    })
    .unwrap();
    assert_eq!(seen[..7], [32, 64, 96, 128, 160, 33, 159]);
    assert_eq!(seen.iter().min(), Some(&0));
    assert_eq!(seen.iter().max(), Some(&(1 << 28)));
}

#[test]
fn probes_find_the_finest_stride_that_the_model_takes() {
    let mut seen = Vec::new();
    let free: Free = &[("batch", &[8, 16])];
    record(file("probes"), &Identity::new(), free, |_, io| {
        let x = input(io)?;
        let batch = x.dims()[0];
        seen.push(batch);
        assert!(batch.is_multiple_of(2));
        io.output("y", if batch % 4 == 2 { -x } else { x })
    })
    .unwrap();
    assert_eq!(seen[5..8], [9, 10, 12]);
    assert!(seen[8..].iter().all(|batch| batch % 4 == 0));
}

#[test]
fn a_probe_that_fails_is_bisected_and_noted() {
    record(file("bisected"), &Identity::new(), BATCH, |_, io| {
        let x = input(io)?;
        assert!(x.dims()[0] <= 5000, "too many");
        io.output("y", x)
    })
    .unwrap();
    let written = fs::read(file("bisected")).unwrap();
    let text = String::from_utf8_lossy(&written);
    assert!(text.contains("at batch = 5001: the model panicked: too many"));
}

#[test]
fn probes_make_little_data_and_store_less() {
    let mut most = 0;
    record(file("square"), &Identity::new(), BATCH, |_, io| {
        let x = input(io)?;
        let n = x.dims()[0];
        most = most.max(n);
        let ones = TensorData::new(vec![1f32; n * n], [n, n]);
        io.output("y", Tensor::from_data(ones, io.device()).matmul(x))
    })
    .unwrap();
    assert!(most < 3000, "{most}");
    assert!(fs::metadata(file("square")).unwrap().len() < 30_000);
}

#[test]
fn without_weights_the_dtypes_are_those_of_the_default_device() {
    record(file("dtypes"), &Identity::new(), &[], |_, io| {
        let x: Tensor<1, Int> = io.input("x", "3")?;
        assert_eq!(x.dtype(), DType::I32);
        io.output("y", x)
    })
    .unwrap();
}

#[test]
fn the_model_stays_on_its_device() {
    let device = Device::flex().autodiff();
    let model = BatchNormConfig::new(4).init(&device);
    record(file("norm"), &model, BATCH, |model, io| {
        let x = input(io)?;
        io.output("y", model.forward(x))
    })
    .unwrap();
    assert_eq!(model.devices(), std::slice::from_ref(&device));
    model.forward(Tensor::<2>::ones([2, 4], &device)).to_data();
}

#[test]
fn gradients_need_layers_that_train_as_they_infer() {
    let linear = LinearConfig::new(4, 1).init(&Device::flex());
    let model = (linear, DropoutConfig::new(0.5).init());
    let attempt = |model| {
        record::<(Linear, Dropout)>(file("dropout"), model, BATCH, |(linear, dropout), io| {
            let loss = linear.forward(dropout.forward(input(io)?));
            let gradients = io.gradients(&loss, &linear)?;
            io.outputs("gradient", &gradients)
        })
    };
    let valid = model.valid();
    let error = attempt(&model).unwrap_err();
    assert!(error.to_string().contains("model.valid()"), "{error}");
    attempt(&valid).unwrap();
}

#[test]
#[rustfmt::skip]
fn the_manuals_training_step() -> Result<()> {
    let (path, model) = (file("step"), LinearConfig::new(784, 10).init(&Device::flex()));
    fusion_mlir::record(path, &model, &[("batch", &[2, 16])], |model, io| {
        let pixels: Tensor<2> = io.input("pixels", "batch, 784")?;
        let wanted = io.input("wanted", "batch, 10")?;
        let model = io.parameters(&model)?;
        let loss = (model.forward(pixels) - wanted).square().mean();
        let gradients = io.gradients(&loss, &model)?;
        io.output("loss", loss)?;
        io.outputs("gradient", &gradients)
    })?;
    let written = fs::read(file("step")).unwrap();
    assert!(String::from_utf8_lossy(&written).contains("gradient.weight"));
    Ok(())
}

#[test]
fn a_missing_folder_is_named() {
    let path = file("missing").join("model");
    let error = record(path, &Identity::new(), BATCH, |_, io| negate(io)).unwrap_err();
    assert!(error.to_string().contains("cannot write"), "{error}");
}
