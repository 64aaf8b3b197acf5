//! Runs the model between, above and below the samples, to find the sizes that a recording is for.
//!
//! The model may refuse a probe. The loader then keeps the artifact from that size.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::capture::Sample;
use crate::file::{Differences, Recording};
use crate::sizes::{self, Sizes, with};
use crate::{Result, error};

const HIGHEST_SIZE: usize = 1 << 28;
/// Limits for the elements of the data that a run makes on the host, and of its largest tensor.
const BUDGET: [f64; 2] = [(1u64 << 22) as f64, (1u64 << 46) as f64];
const LARGEST_FACTOR: f64 = 8.0;
/// The host may also do work that no tensor shows. A run that takes the first of these times
/// longer than expected makes the next step short, and one that takes the second is the last.
const DELAYS: [Duration; 2] = [Duration::from_millis(4), Duration::from_millis(100)];
const SECONDS_PER_ELEMENT: f64 = 2e-7;
/// Every size below this one is tried.
const SMALL: usize = 8;
/// A series of probes is thinned to about this many operations, but to no fewer than two runs.
const STORED_OPERATIONS: usize = 2048;

pub(crate) struct Prober<'a> {
    pub recording: &'a mut Recording,
    pub run: &'a mut dyn FnMut(Sizes) -> Result<Sample>,
    /// The longest time that a sample took.
    pub usual_time: Duration,
}

/// The values `low + n * stride` of a size, of which the samples go up to `high`.
#[derive(Clone, Copy)]
struct Grid {
    low: usize,
    high: usize,
    stride: usize,
}

impl Grid {
    /// The highest value up to `value`, or else the lowest of all.
    fn floor(self, value: usize) -> usize {
        let lowest = self.low % self.stride;
        lowest + value.saturating_sub(lowest) / self.stride * self.stride
    }
}

impl Prober<'_> {
    pub fn probe(&mut self, first: &Sizes, others: &[Sizes]) {
        let (mut lower, mut upper) = (Vec::new(), Vec::new());
        for (name, &low) in first {
            let values = others.iter().map(|sizes| sizes[name]);
            let high = values.clone().fold(low, usize::max);
            let stride = values.fold(0, |stride, value| sizes::gcd(stride, value - low));
            let grid = Grid { low, high, stride };
            let at = |value| with(first, name, value);
            let stride = self.between(grid, &at);
            let fine = Grid { stride, ..grid };
            let least = self.below(low, 0, &|value| at(fine.floor(value)));
            let along = |value| at(fine.floor(value));
            let (most, runs) = self.above(high, HIGHEST_SIZE, grid, &along);
            // The runs beside the bound of a clamp tell it from a jump.
            for bound in self
                .recording
                .likely_bounds(name, &runs, high..most.max(high))
            {
                for value in [bound, bound + stride] {
                    match self.attempt(along(value)) {
                        Ok(run) => self.recording.add_probes(vec![run]),
                        Err(error) => self.recording.add_failure(along(value), &error),
                    }
                }
            }
            self.recording.add_probes(thinned(runs));
            lower.push((name, fine, fine.floor(least).max(1)..=low));
            upper.push((name, grid, high..=fine.floor(most)));
        }
        if first.len() > 1 {
            let (end, start) = span(&lower);
            self.below(start, end, &|value| together(&lower, value));
            let (start, end) = span(&upper);
            let any = Grid {
                low: start,
                high: start,
                stride: 1,
            };
            let (_, runs) = self.above(start, end, any, &|value| together(&upper, value));
            self.recording.add_probes(thinned(runs));
        }
    }

    /// Gives the finest stride that the model takes.
    fn between(&mut self, grid: Grid, at: &dyn Fn(usize) -> Sizes) -> usize {
        let Grid { low, high, stride } = grid;
        for step in (1..=stride / 2).filter(|&step| stride.is_multiple_of(step)) {
            // One value lies just above a multiple of the stride, and one just below.
            let values = [low + step, high - step];
            let values = values.iter().take(stride / step - 1);
            let runs: Result<Vec<_>> = values.map(|&value| self.attempt(at(value))).collect();
            if let Ok(runs) = runs {
                self.recording.add_probes(runs);
                return step;
            }
        }
        stride
    }

    /// Halves the size, or lowers a small one by 1, down to `end`. Gives the last value.
    fn below(&mut self, start: usize, end: usize, at: &dyn Fn(usize) -> Sizes) -> usize {
        let (mut runs, mut value) = (Vec::new(), start);
        while value > end {
            let next = end.max((value / 2).max(value.min(SMALL + 1) - 1));
            value = self.advance(value, next, at, &mut runs);
            if value != next {
                break;
            }
        }
        // Sizes of 1 and 0 are special to many models, so each is kept with the size before it.
        let special = runs.split_off(runs.len().saturating_sub(3));
        self.recording.add_probes(thinned(runs));
        self.recording.add_probes(special);
        value
    }

    /// Multiplies the size as long as the next run is likely to be cheap. Gives the last value.
    fn above(
        &mut self,
        start: usize,
        end: usize,
        grid: Grid,
        at: &dyn Fn(usize) -> Sizes,
    ) -> (usize, Vec<Differences>) {
        let (mut runs, mut value, mut factor) = (Vec::new(), start, 2.0);
        let mut earlier = None;
        while value < end && factor >= 1.5 {
            // Round numbers would hide how a quotient is rounded.
            let next = grid
                .floor(end)
                .min(grid.floor((value as f64 * factor) as usize + value / 3));
            if next <= value {
                break;
            }
            let (count, clock) = (runs.len(), Instant::now());
            value = self.advance(value, next, at, &mut runs);
            if value != next {
                break;
            }
            if let Some(run) = runs.get(count) {
                let delay = self.delay(clock, run);
                let allowed = match delay {
                    _ if delay > DELAYS[1] => 1.0,
                    _ if delay > DELAYS[0] => 2.0,
                    _ => LARGEST_FACTOR,
                };
                factor = affordable_factor(earlier, (value, run.cost)).min(allowed);
                earlier = Some((value, run.cost));
            }
        }
        (value, runs)
    }

    /// Adds a run at `to`, or else at the nearest value that bisection finds. Gives that value.
    fn advance(
        &mut self,
        from: usize,
        to: usize,
        at: &dyn Fn(usize) -> Sizes,
        runs: &mut Vec<Differences>,
    ) -> usize {
        let (mut good, mut bad, mut next) = (from, to, to);
        let (mut found, mut failure) = (None, None::<(Sizes, _)>);
        loop {
            let sizes = at(next);
            if sizes == at(good) {
                good = next;
            } else if failure.as_ref().is_some_and(|(failed, _)| *failed == sizes) {
                bad = next;
            } else {
                match self.attempt(sizes.clone()) {
                    Ok(run) => (good, found) = (next, Some(run)),
                    Err(error) => (bad, failure) = (next, Some((sizes, error))),
                }
            }
            // A slow model is only bisected to within an eighth.
            let precision = if self.usual_time > DELAYS[1] {
                good / 8
            } else {
                0
            };
            if good.abs_diff(bad) <= precision.max(1) {
                break;
            }
            next = good.midpoint(bad);
        }
        runs.extend(found);
        if let Some((sizes, error)) = failure {
            self.recording.add_failure(sizes, &error);
        }
        good
    }

    /// How much longer a run takes than its data explains. The machine may have been busy, so a
    /// slow run is repeated.
    fn delay(&mut self, clock: Instant, run: &Differences) -> Duration {
        let expected =
            2 * self.usual_time + Duration::from_secs_f64(run.cost[0] * SECONDS_PER_ELEMENT);
        let mut time = clock.elapsed();
        for _ in 0..2 {
            if time > expected + DELAYS[0] {
                let clock = Instant::now();
                let _ = self.attempt(run.sizes.clone());
                time = time.min(clock.elapsed());
            }
        }
        time.saturating_sub(expected)
    }

    fn attempt(&mut self, sizes: Sizes) -> Result<Differences> {
        let sample = error::quietly(|| (self.run)(sizes))?;
        self.recording.probe(sample)
    }
}

/// A size with the values that it has been confirmed at, on one side of the samples.
type Confirmed<'a> = (&'a String, Grid, RangeInclusive<usize>);

fn span(all: &[Confirmed]) -> (usize, usize) {
    let ends = all
        .iter()
        .map(|(_, _, range)| (*range.start(), *range.end()));
    ends.fold((usize::MAX, 0), |a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// Every size as near to `value` as it has been confirmed.
fn together(all: &[Confirmed], value: usize) -> Sizes {
    let each = all.iter().map(|(name, grid, range)| {
        let nearest = match value {
            _ if value >= *range.end() => *range.end(),
            _ => grid
                .floor(value)
                .max(grid.floor(range.start() + grid.stride - 1)),
        };
        (name.to_string(), nearest)
    });
    each.collect()
}

/// How far a size may grow within the budget, if each cost keeps to the power that it has shown.
fn affordable_factor(earlier: Option<(usize, [f64; 2])>, (value, cost): (usize, [f64; 2])) -> f64 {
    let factors = (0..BUDGET.len()).map(|kind| {
        let power = earlier.map_or(3.0, |(before, old)| {
            (cost[kind] / old[kind]).log(value as f64 / before as f64)
        });
        (BUDGET[kind] / cost[kind]).powf(1.0 / power.max(1.0))
    });
    factors.fold(f64::INFINITY, f64::min)
}

/// Evenly spaced runs, with the last.
fn thinned(runs: Vec<Differences>) -> Vec<Differences> {
    let operations = runs.last().map_or(0, |run| run.operations.len());
    let step = runs
        .len()
        .div_ceil((STORED_OPERATIONS / operations.max(1)).max(2));
    let mut kept: Vec<_> = runs.into_iter().rev().step_by(step.max(1)).collect();
    kept.reverse();
    kept
}
