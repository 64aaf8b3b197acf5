//! Records models for fusion-mlir, and runs the same code on Flex, for tests and benchmarks.

mod coverage;
mod networks;
mod port;
mod variants;

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::time::{Duration, Instant};

use burn::prelude::*;

use port::{Flex, Port};

const USAGE: &str = "usage: models variants
       models record MODEL FILE
       models run MODEL INPUTS OUTPUTS
       models time MODEL INPUTS SECONDS";

type Outcome = Result<(), Box<dyn Error>>;

/// A model with its inputs and outputs.
trait Case: Module {
    const FREE: &[(&str, &[usize])] = &[("batch", &[2, 8])];

    fn new(device: &Device) -> Self;

    fn forward(self, port: &mut Port) -> fusion_mlir::Result<()>;
}

fn main() -> Outcome {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    match words[..] {
        ["variants"] => variants::print(),
        [_, "convnet", ..] => perform::<networks::ConvNet>(&words),
        [_, "transformer", ..] => perform::<networks::Transformer>(&words),
        [_, "lstm", ..] => perform::<networks::Recurrent<32>>(&words),
        [_, "long_lstm", ..] => perform::<networks::Recurrent<256>>(&words),
        [_, "integers", ..] => perform::<networks::Hashing>(&words),
        [_, "training", ..] => perform::<networks::Training>(&words),
        [_, "operations", ..] => perform::<coverage::Operations>(&words),
        [_, "layers", ..] => perform::<coverage::Layers>(&words),
        [_, "ctc", ..] => perform::<coverage::Ctc>(&words),
        [_, "sizes", ..] => perform::<coverage::FreeSizes>(&words),
        [_, "clamps", ..] => perform::<coverage::Clamps>(&words),
        [_, "branches", ..] => perform::<coverage::Branches>(&words),
        [_, "quantised", ..] => perform::<coverage::Quantised>(&words),
        _ => Err(USAGE.into()),
    }
}

fn perform<C: Case>(words: &[&str]) -> Outcome {
    let device = Device::flex();
    device.seed(0);
    // This draws the lazy weights, in the same order for every command.
    let model = C::new(&device).valid();
    match *words {
        ["record", _, file] => fusion_mlir::record(file, &model, C::FREE, |model, io| {
            model.forward(&mut Port::Recorder(io))
        })?,
        ["run", _, inputs, outputs] => {
            let mut flex = Flex::new(read(inputs)?);
            model.forward(&mut Port::Flex(&mut flex))?;
            fs::write(outputs, rmp_serde::to_vec_named(&flex.results())?)?;
        }
        ["time", _, inputs, seconds] => {
            let mut flex = Flex::new(read(inputs)?);
            let end = Instant::now() + Duration::from_secs_f64(seconds.parse()?);
            let mut times = Vec::new();
            while times.len() < 3 || Instant::now() < end {
                let copy = model.clone();
                let start = Instant::now();
                copy.forward(&mut Port::Flex(&mut flex))?;
                times.push(start.elapsed());
            }
            times.sort();
            println!("{}", times[times.len() / 2].as_secs_f64());
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

fn read(path: &str) -> Result<BTreeMap<String, TensorData>, Box<dyn Error>> {
    Ok(rmp_serde::from_slice(&fs::read(path)?)?)
}
