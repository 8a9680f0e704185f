//! The values that a numeric column can take, as far as its observed values show.

/// Values are tested for a common step up to this many decimal places.
const MAX_DECIMALS: i32 = 6;
/// An end is closed if the Poisson probability of no value beyond it is below this level.
const TRUNCATION_TEST_LEVEL: f64 = 0.05;

/// Inside the observed range, the support is the observed values. Beyond an open end it continues in the column's step.
pub struct Support {
    /// The distinct observed values, in increasing order.
    values: Vec<f64>,
    /// Whether the minimum is a floor, and the maximum a ceiling.
    is_closed: [bool; 2],
    /// The greatest common divisor of the differences between values, in units of `1 / multiplier`.
    lattice: Option<Lattice>,
}

#[derive(Clone, Copy)]
struct Lattice {
    step: f64,
    multiplier: f64,
}

impl Support {
    /// `observed` must not be empty.
    pub fn new(observed: &[f64], is_categorical: bool) -> Self {
        let mut values = observed.to_vec();
        values.sort_unstable_by(f64::total_cmp);
        let mut counts: Vec<usize> = values.chunk_by(|a, b| a == b).map(<[f64]>::len).collect();
        values.dedup();
        let lattice = find_lattice(&values);
        // Codes and ratings are numbered from 0 or 1.
        let is_numbered =
            lattice.is_some_and(|lattice| lattice.multiplier == 1.0) && (0.0..=1.0).contains(&values[0]);
        let is_closed = [values[0], values[values.len() - 1]].map(|end| {
            let is_closed = is_categorical
                || end == 0.0
                || (is_numbered && is_exhaustive(&counts))
                || is_truncated(&counts);
            counts.reverse();
            is_closed
        });
        Self { values, is_closed, lattice }
    }

    pub fn get_range(&self) -> [f64; 2] {
        [self.values[0], self.values[self.values.len() - 1]]
    }

    pub fn is_floor_or_ceiling(&self, value: f64) -> bool {
        let [minimum, maximum] = self.get_range();
        (self.is_closed[0] && value == minimum) || (self.is_closed[1] && value == maximum)
    }

    /// Rounds `value` to one of its two neighbours in the support, at random so that the mean is unchanged.
    ///
    /// A neighbour outside `bounds` is not used. If both are outside, `value` is not rounded.
    pub fn round(&self, value: f64, uniform: f64, [lower, upper]: [f64; 2]) -> f64 {
        let [below, above] = self.find_neighbours(value);
        match [below, above].map(|neighbour| (lower..=upper).contains(&neighbour)) {
            [true, true] if uniform * (above - below) < value - below => above,
            [true, _] => below,
            [false, true] => above,
            [false, false] => value,
        }
    }

    fn find_neighbours(&self, value: f64) -> [f64; 2] {
        let index = self.values.partition_point(|&other| other < value);
        if (1..self.values.len()).contains(&index) {
            return [self.values[index - 1], self.values[index]];
        }
        let side = usize::from(index > 0);
        let end = self.get_range()[side];
        if self.is_closed[side] {
            return [end; 2];
        }
        let Some(Lattice { step, multiplier }) = self.lattice else { return [value; 2] };
        // Rounding to the nearest step keeps a small shift from creating a value that was never observed.
        let origin = (end * multiplier).round();
        let nearest = origin + ((value * multiplier - origin) / step).round() * step;
        let smallest_positive = (origin - 1.0).rem_euclid(step) + 1.0;
        [if self.values[0] > 0.0 { nearest.max(smallest_positive) } else { nearest } / multiplier; 2]
    }
}

/// Whether unseen values are rarer than the extreme value. `counts` has the distinct values' frequencies, from that end.
///
/// The number of values seen once estimates the frequency of unseen values (Good 1953).
fn is_exhaustive(counts: &[usize]) -> bool {
    counts.iter().filter(|&&count| count == 1).count() <= counts[0]
}

/// Whether the frequencies `counts`, from the extreme value inwards, end too abruptly for a tail.
///
/// Their logarithms are extrapolated one value outwards, along a line or a concave parabola.
fn is_truncated(counts: &[usize]) -> bool {
    let get_count = |index: usize| counts.get(index).map_or(0.0, |&count| count as f64);
    let (outer_ratio, inner_ratio) =
        (get_count(0) / (get_count(1) + 1.0), get_count(1) / (get_count(2) + 1.0));
    let curvature = (outer_ratio / inner_ratio.min(1.0)).min(1.0);
    let expected_count = get_count(0) * outer_ratio * curvature;
    (-expected_count).exp() < TRUNCATION_TEST_LEVEL
}

fn find_lattice(values: &[f64]) -> Option<Lattice> {
    let is_integer = |value: f64| value.abs() < 1e15 && (value - value.round()).abs() <= 1e-14 * value.abs();
    let multiplier = (0..=MAX_DECIMALS)
        .map(|decimals| 10f64.powi(decimals))
        .find(|multiplier| values.iter().all(|value| is_integer(value * multiplier)))?;
    let mut step = 0;
    for [first, second] in values.array_windows() {
        let mut difference = ((second - first) * multiplier).round() as u64;
        while difference > 0 && step != 1 {
            (step, difference) = (difference, step % difference);
        }
    }
    (step > 0).then_some(Lattice { step: step as f64, multiplier })
}
