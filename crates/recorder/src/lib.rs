//! Records a [Burn](https://burn.dev) model as a file that `fusion-mlir compile` takes.
//!
//! [`record`] runs a closure on Burn's capture device, which lists operations and computes nothing.
//! The closure names its inputs and outputs through [`Io`]. `docs/burn.md` in the repository is the
//! manual.

#![warn(missing_docs)]

mod capture;
mod error;
mod file;
mod io;
mod linear;
mod operations;
mod parameters;
mod probes;
mod sizes;

use std::path::Path;
use std::time::{Duration, Instant};

use burn::module::Module;

pub use error::{Error, Result};
pub use io::Io;
pub use operations::{detach, fake_quantize};

/// Records `forward`, and writes it to `path` with the weights of `model`.
///
/// `forward` gets a copy of the model on the capture device; `model` itself is left as it is. For
/// a function without weights, pass `&burn::nn::Identity::new()`.
///
/// `free` names the sizes that may vary, each with two or more examples: `&[("batch", &[2, 16])]`.
/// `forward` then runs many times, at those sizes and at others from 0 to far above them, so that the
/// compiler can infer every number that follows from them, and refuse the sizes where it cannot.
///
/// # Errors
///
/// If `forward` fails or panics, if its operations depend on a free size, or if the file cannot be
/// written. A file that is already at `path` is then left as it was.
pub fn record<M: Module>(
    path: impl AsRef<Path>,
    model: &M,
    free: &[(&str, &[usize])],
    mut forward: impl FnMut(M, &mut Io) -> Result<()>,
) -> Result<()> {
    let (first, others) = sizes::samples(free)?;
    let mut recording = file::Recording::new(capture::run(model, first.clone(), &mut forward)?);
    let mut usual_time = Duration::ZERO;
    for sizes in &others {
        let clock = Instant::now();
        let sample = capture::run(model, sizes.clone(), &mut forward).map_err(|error| {
            error.with_advice(
                "The model is also recorded at sizes between or above the examples. If it cannot \
                 take those, give five examples that it can",
            )
        })?;
        recording.add(sample)?;
        usual_time = usual_time.max(clock.elapsed());
    }
    // The model may refuse a probe by panicking, which must not end the program.
    if cfg!(panic = "unwind") {
        let mut prober = probes::Prober {
            recording: &mut recording,
            run: &mut |sizes| capture::run(model, sizes, &mut forward),
            usual_time,
        };
        prober.probe(&first, &others);
    }
    recording.write(path.as_ref())
}
