//! Chooses the sizes at which a model is recorded.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Error, Result};

/// A value for each free size.
pub(crate) type Sizes = BTreeMap<String, usize>;

/// Two values determine a formula, and the others check it.
const VALUES: usize = 5;

/// The first sample and the others: each size varied alone, then all of them together.
pub(crate) fn samples(free: &[(&str, &[usize])]) -> Result<(Sizes, Vec<Sizes>)> {
    let mut values = BTreeMap::new();
    for &(name, examples) in free {
        if !is_name(name) {
            return Err(Error::new(format!(
                "`{name}` cannot name a size; use ASCII letters, digits and underscores, as in \
                 `batch`"
            )));
        }
        if values.insert(name, extended(name, examples)?).is_some() {
            return Err(Error::new(format!("the size `{name}` is listed twice")));
        }
    }
    let together = |position: usize| -> Sizes {
        let pairs = values.iter();
        pairs
            .map(|(name, all)| (name.to_string(), all[position]))
            .collect()
    };
    let (first, mut others) = (together(0), Vec::new());
    for (name, all) in &values {
        others.extend(all[1..].iter().map(|&value| with(&first, name, value)));
    }
    if values.len() > 1 {
        others.extend((1..VALUES).map(together));
    }
    Ok((first, others))
}

pub(crate) fn with(sizes: &Sizes, name: &str, value: usize) -> Sizes {
    let mut changed = sizes.clone();
    changed.insert(name.to_string(), value);
    changed
}

pub(crate) fn describe(sizes: &Sizes) -> String {
    let parts = sizes.iter().map(|(name, size)| format!("{name} = {size}"));
    parts.collect::<Vec<_>>().join(", ")
}

fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// The examples, and further values that the model is likely to take: multiples of the examples'
/// common divisor, between them where there is room.
fn extended(name: &str, examples: &[usize]) -> Result<Vec<usize>> {
    let mut values: BTreeSet<usize> = examples.iter().copied().collect();
    let (low, high) = match (values.first(), values.last()) {
        (Some(&low), Some(&high)) if 0 < low && low < high && high <= u32::MAX as usize => {
            (low, high)
        }
        _ => {
            return Err(Error::new(format!(
                "the size `{name}` needs two different examples from 1 to 2^32 - 1, such as \
                 &[2, 16], not {examples:?}"
            )));
        }
    };
    let step = values.iter().fold(0, |a, &b| gcd(a, b));
    let span = (high - low) / step;
    // Neighbours differ in parity, which tells rounding down from rounding up.
    let between = [span / 3, span / 3 + 1, span * 3 / 4].map(|steps| low + steps * step);
    let mut further = between.into_iter().chain((1..).map(|n| high + n * step));
    while values.len() < VALUES {
        values.extend(further.next());
    }
    Ok(values.into_iter().collect())
}

pub(crate) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
