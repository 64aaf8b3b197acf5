//! The file: one whole run, and what differs in each of the others.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::BufWriter;
use std::ops::Range;
use std::path::Path;

use burn::backend::ir::{GraphIr, OperationIr, TensorId};
use burn::tensor::{DType, TensorData};
use serde::Serialize;

use crate::capture::Sample;
use crate::sizes::{Sizes, describe};
use crate::{Error, Result};

const VERSION: u32 = 1;

/// Of the data that a probe makes, this many elements are kept along each axis.
const EXCERPT: usize = 8;

pub(crate) struct Recording {
    first: Sample,
    others: Vec<Differences>,
    probes: Vec<Differences>,
    failures: Vec<Failure>,
}

#[derive(Serialize)]
pub(crate) struct Differences {
    pub sizes: Sizes,
    pub operations: Vec<(usize, OperationIr)>,
    values: Vec<(TensorId, TensorData)>,
    /// The elements of `values` when they were whole, and those of the largest tensor.
    #[serde(skip)]
    pub cost: [f64; 2],
}

/// A probe that the model refused, or at which it ran other operations.
#[derive(Serialize)]
struct Failure {
    sizes: Sizes,
    cause: String,
}

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    graph: &'a GraphIr,
    values: Vec<(&'a TensorId, &'a TensorData)>,
    names: Vec<(&'a TensorId, &'a String)>,
    sizes: &'a Sizes,
    samples: &'a [Differences],
    probes: &'a [Differences],
    failures: &'a [Failure],
}

impl Recording {
    pub fn new(first: Sample) -> Self {
        let (others, probes, failures) = Default::default();
        Self {
            first,
            others,
            probes,
            failures,
        }
    }

    pub fn add(&mut self, sample: Sample) -> Result<()> {
        self.check_alike(&sample)?;
        self.others.push(self.differences(sample));
        Ok(())
    }

    /// What is stored of a probe, if it is like the other runs.
    pub fn probe(&self, sample: Sample) -> Result<Differences> {
        self.check_alike(&sample)?;
        let mut found = self.differences(sample);
        for (_, data) in &mut found.values {
            *data = excerpt(data);
        }
        Ok(found)
    }

    /// The first few bounds in `range` at which a clamp of this size would explain the runs: the
    /// numbers that have stopped changing with it, and the distances from it that have.
    pub fn likely_bounds(
        &self,
        name: &str,
        runs: &[Differences],
        range: Range<usize>,
    ) -> Vec<usize> {
        let [.., earlier, last] = runs else {
            return Vec::new();
        };
        let sizes = [&self.first.sizes, &earlier.sizes, &last.sizes].map(|all| all[name] as f64);
        let mut found = BTreeSet::new();
        for (position, operation) in &last.operations {
            let Ok(n) = earlier.operations.binary_search_by_key(position, |x| x.0) else {
                continue;
            };
            let first = &self.first.graph.operations[*position];
            let [a, b, c] = [first, &earlier.operations[n].1, operation].map(numbers);
            for ((a, b), c) in a.into_iter().zip(b).zip(c) {
                let both = [[a, b, c], [sizes[0] - a, sizes[1] - b, sizes[2] - c]];
                let settled = both.into_iter().filter(|[a, b, c]| a != b && b == c);
                found.extend(settled.map(|[_, _, bound]| bound as usize));
            }
        }
        found.range(range).take(4).copied().collect()
    }

    pub fn add_probes(&mut self, probes: Vec<Differences>) {
        self.probes.extend(probes);
    }

    pub fn add_failure(&mut self, sizes: Sizes, error: &Error) {
        let text = error.to_string();
        let cause = text.lines().next().unwrap_or_default().to_string();
        self.failures.push(Failure { sizes, cause });
    }

    fn differences(&self, sample: Sample) -> Differences {
        let first = &self.first;
        let operations = sample.graph.operations.into_iter().enumerate();
        let operations: Vec<_> = operations
            .filter(|(position, operation)| *operation != first.graph.operations[*position])
            .collect();
        let values = sample.values.into_iter();
        let values: Vec<_> = values
            .filter(|(id, data)| first.values.get(id) != Some(data))
            .collect();
        let count = |shape: &[usize]| shape.iter().map(|&size| size as f64).product::<f64>();
        let made: f64 = values.iter().map(|(_, data)| count(data.shape())).sum();
        let tensors = operations.iter().flat_map(|(_, each)| each.nodes());
        let largest = tensors.map(|x| count(&x.shape)).fold(1.0, f64::max);
        Differences {
            sizes: sample.sizes,
            operations,
            values,
            cost: [made.max(1.0), largest],
        }
    }

    /// Runs may differ in their numbers, but not in their operations or in how those connect.
    fn check_alike(&self, sample: &Sample) -> Result<()> {
        let (ours, theirs) = (&self.first.graph, &sample.graph);
        let mut pairs = ours.operations.iter().zip(&theirs.operations).enumerate();
        let counts = (ours.operations.len(), theirs.operations.len());
        let difference = if counts.0 != counts.1 {
            format!("{} operations become {}", counts.0, counts.1)
        } else if let Some((position, (a, b))) = pairs.find(|(_, (a, b))| outline(a) != outline(b))
        {
            let (old, new) = (outline(a).0, outline(b).0);
            format!("operation {position} ({old}) becomes another ({new})")
        } else if (&ours.inputs, &ours.outputs, &self.first.names)
            != (&theirs.inputs, &theirs.outputs, &sample.names)
        {
            "the inputs or outputs change".to_string()
        } else {
            return Ok(());
        };
        let (from, to) = (describe(&self.first.sizes), describe(&sample.sizes));
        let error = Error::new(format!("from {from} to {to}, {difference}"));
        Err(error.with_advice(
            "A recording is straight-line, so a size that counts the steps of a loop or decides a \
             branch cannot be free. Write it as a number, or record one step with its state as \
             inputs and outputs. Burn itself takes other paths for a size of 1, so start at 2",
        ))
    }

    /// Writes beside `path` and then renames, so that a failure loses no earlier file.
    pub fn write(&self, path: &Path) -> Result<()> {
        let mut partial = path.as_os_str().to_owned();
        partial.push(format!(".{}.partial", std::process::id()));
        let written = (|| {
            let mut file = BufWriter::new(File::create(&partial)?);
            rmp_serde::encode::write_named(&mut file, &self.document())
                .map_err(std::io::Error::other)?;
            file.into_inner()?.sync_all()?;
            fs::rename(&partial, path)
        })();
        written.map_err(|cause| {
            let _ = fs::remove_file(&partial);
            Error::new(format!("cannot write {}: {cause}", path.display()))
        })
    }

    fn document(&self) -> Document<'_> {
        let first = &self.first;
        Document {
            version: VERSION,
            graph: &first.graph,
            values: first.values.iter().collect(),
            names: first.names.iter().collect(),
            sizes: &first.sizes,
            samples: &self.others,
            probes: &self.probes,
            failures: &self.failures,
        }
    }
}

/// Evenly spaced elements along each axis, from its first to its last.
fn excerpt(data: &TensorData) -> TensorData {
    if let DType::QFloat(_) = data.dtype() {
        return data.clone();
    }
    let (mut shape, mut offsets) = (Vec::new(), vec![0]);
    for &size in data.shape().iter() {
        let count = size.min(EXCERPT);
        let along = |start| (0..count).map(move |n| start + n * (size - 1) / (count - 1).max(1));
        offsets = offsets
            .iter()
            .flat_map(|outer| along(outer * size))
            .collect();
        shape.push(count);
    }
    let (bytes, width) = (data.as_bytes(), data.dtype().size());
    let kept = offsets.iter().flat_map(|n| &bytes[n * width..][..width]);
    TensorData::from_bytes_vec(kept.copied().collect(), shape, data.dtype())
}

fn numbers(operation: &OperationIr) -> Vec<f64> {
    let text = format!("{operation:?}");
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
    words.filter_map(|word| word.parse().ok()).collect()
}

/// An operation's variant, and the ids of its tensors.
fn outline(operation: &OperationIr) -> (String, Vec<TensorId>) {
    // Such a text starts as in `NumericFloat(F32, MulScalar(ScalarOpIr {`.
    let text = format!("{operation:?}");
    let head = text.split('{').next().unwrap_or_default();
    let variant = head.rsplit('(').nth(1).unwrap_or(head).rsplit(' ').next();
    let ids = operation.nodes().iter().map(|tensor| tensor.id).collect();
    (variant.unwrap_or_default().to_string(), ids)
}
