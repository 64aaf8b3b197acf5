//! The file: one whole run, and what differs in each of the others.

use std::fs::{self, File};
use std::io::BufWriter;
use std::path::Path;

use burn::backend::ir::{GraphIr, OperationIr, TensorId};
use burn::tensor::TensorData;
use serde::Serialize;

use crate::capture::Sample;
use crate::sizes::{Sizes, describe};
use crate::{Error, Result};

const VERSION: u32 = 1;

pub(crate) struct Recording {
    first: Sample,
    others: Vec<Differences>,
}

#[derive(Serialize)]
struct Differences {
    sizes: Sizes,
    operations: Vec<(usize, OperationIr)>,
    values: Vec<(TensorId, TensorData)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    probed: Option<String>,
}

#[derive(Serialize)]
struct Document<'a> {
    version: u32,
    graph: &'a GraphIr,
    values: Vec<(&'a TensorId, &'a TensorData)>,
    names: Vec<(&'a TensorId, &'a String)>,
    sizes: &'a Sizes,
    samples: &'a [Differences],
}

impl Recording {
    pub fn new(first: Sample) -> Self {
        let others = Vec::new();
        Self { first, others }
    }

    pub fn add(&mut self, sample: Sample) -> Result<()> {
        self.check_alike(&sample)?;
        self.push(sample, None);
        Ok(())
    }

    /// Adds runs that the loader may leave out, if all of them are like the others.
    pub fn add_probes(&mut self, name: &str, probes: Vec<Sample>) -> Result<()> {
        probes
            .iter()
            .try_for_each(|probe| self.check_alike(probe))?;
        for probe in probes {
            self.push(probe, Some(name.to_string()));
        }
        Ok(())
    }

    fn push(&mut self, sample: Sample, probed: Option<String>) {
        let first = &self.first;
        let operations = sample.graph.operations.into_iter().enumerate();
        let values = sample.values.into_iter();
        self.others.push(Differences {
            sizes: sample.sizes,
            operations: operations
                .filter(|(position, operation)| *operation != first.graph.operations[*position])
                .collect(),
            values: values
                .filter(|(id, data)| first.values.get(id) != Some(data))
                .collect(),
            probed,
        });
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
        }
    }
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
