//! Tails and quantiles of many rows at once, each with its own shape but all of one base distribution.
//!
//! Vector code handles a group of rows in plain probabilities. It returns NaN for a row that is too far in a
//! tail or converges too slowly, and that row is solved alone, in logs.

use super::base::{Base, SADDLEPOINT_CURVATURE, Shape};
use super::density::LogDensity;
use super::inversion::{
    NORMAL_TABLE, QuantileTable, TABLE_LIMIT, compute_max_step, compute_quantile, compute_step,
    estimate_normal_quantile, transform_normal_quantile,
};
use epiknot_numerics::simd::{self, vectorised};
use epiknot_numerics::special::incomplete::{self, GROUP_SIZE, Group};
use epiknot_numerics::special::log_cdf::scaled_normal_tail;

const MAX_ROUNDS: usize = 4;
const MISSING: Group = [f64::NAN; GROUP_SIZE];

/// Runs `$body` with `$constant` equal to `$base`, so that each copy keeps only one distribution's code.
macro_rules! specialise {
    ($base:expr, $constant:ident => $body:expr) => {
        specialise!($base, $constant => $body; Gamma, InverseGaussian, Student, Beta)
    };
    ($base:expr, $constant:ident => $body:expr; $($variant:ident),*) => {
        match $base {
            $(Base::$variant => {
                const $constant: Base = Base::$variant;
                vectorised(#[inline(always)] move || $body)
            })*
            base => unreachable!("{base:?} quantiles are not iterative"),
        }
    };
}

/// Up to [`GROUP_SIZE`] rows, padded with NaN.
#[derive(Clone, Copy)]
struct GroupInput {
    a: Group,
    b: Group,
    log_constant: Group,
    z: Group,
}

/// The density, the derivatives of its logarithm, and both tails.
struct GroupEvaluation {
    density: Group,
    derivatives: [Group; 4],
    below: Group,
    above: Group,
}

impl GroupInput {
    fn gather<'a>(rows: impl Iterator<Item = (&'a Shape, f64)>) -> Self {
        let mut group = Self { a: MISSING, b: MISSING, log_constant: MISSING, z: MISSING };
        for (i, (shape, z)) in (0..GROUP_SIZE).zip(rows) {
            (group.a[i], group.b[i], group.log_constant[i]) = (shape.a, shape.b, shape.log_constant);
            group.z[i] = z;
        }
        group
    }

    /// Initial values of the quantiles, where `z` holds those of the normal distribution.
    #[inline(never)]
    fn estimate_quantiles(&self, base: Base, log_odds: &Group) -> Group {
        specialise!(base, BASE => {
            let mut z = self.z;
            for i in 0..GROUP_SIZE {
                let shape = Shape { base: BASE, a: self.a[i], b: self.b[i], log_constant: self.log_constant[i] };
                z[i] = transform_normal_quantile(&shape, log_odds[i], z[i]);
            }
            z
        })
    }

    #[inline(never)]
    fn evaluate(&self, base: Base) -> GroupEvaluation {
        specialise!(base, BASE => self.evaluate_constant_base(BASE))
    }

    #[inline(always)]
    fn evaluate_constant_base(&self, base: Base) -> GroupEvaluation {
        let [mut a, mut b, mut x, mut y, mut factor, mut offset, mut is_lower] = [MISSING; 7];
        let mut out =
            GroupEvaluation { density: MISSING, derivatives: [MISSING; 4], below: MISSING, above: MISSING };
        for i in 0..GROUP_SIZE {
            let (kernel, terms) = base.evaluate_iterative(self.a[i], self.b[i], self.z[i]);
            let log_density = kernel.value + self.log_constant[i];
            let is_fast = (base == Base::InverseGaussian) | (kernel.curvature < SADDLEPOINT_CURVATURE);
            let is_usable = is_fast & (log_density > -600.0);
            out.density[i] = if is_usable { log_density } else { f64::NAN };
            let [slope, curvature, third, fourth] = &mut out.derivatives;
            (slope[i], curvature[i]) = (kernel.slope, kernel.curvature);
            (third[i], fourth[i]) = (kernel.third, kernel.fourth);
            (a[i], b[i], y[i]) = (terms.a, terms.b, terms.y);
            x[i] = if is_usable { terms.x } else { f64::NAN };
            (factor[i], offset[i]) = (terms.factor, terms.offset);
            is_lower[i] = f64::from(terms.is_lower);
        }
        let ratios = match base {
            Base::Gamma => incomplete::gamma_tail_ratios(&a, &x, &is_lower),
            Base::InverseGaussian => [1.0; GROUP_SIZE],
            _ => incomplete::beta_tail_ratios(&a, &b, &x, &y),
        };
        for i in 0..GROUP_SIZE {
            out.density[i] = simd::exp(out.density[i]);
            let tail = offset[i] + out.density[i] * (factor[i] * ratios[i]);
            let tail = if (tail > 1e-280) & (tail < 1.0) { tail } else { f64::NAN };
            (out.below[i], out.above[i]) =
                if is_lower[i] > 0.0 { (tail, 1.0 - tail) } else { (1.0 - tail, tail) };
        }
        out
    }
}

impl GroupEvaluation {
    /// The next iterates, and whether each is the last. One whose step is too long is NaN.
    #[inline(never)]
    fn advance_quantiles(&self, z: &Group, log_odds: &Group) -> (Group, Group) {
        vectorised(
            #[inline(always)]
            move || {
                let (mut next, mut is_final) = (MISSING, MISSING);
                let [slope, curvature, third, fourth] = &self.derivatives;
                for i in 0..GROUP_SIZE {
                    let density = LogDensity {
                        value: 0.0,
                        slope: slope[i],
                        curvature: curvature[i],
                        third: third[i],
                        fourth: fourth[i],
                    };
                    let residual = log_odds[i] - simd::ln(self.below[i] / self.above[i]);
                    let hazards = (self.density[i] / self.below[i], self.density[i] / self.above[i]);
                    let (step, is_last) = compute_step(&density, residual, hazards);
                    next[i] = z[i] + if step.abs() < compute_max_step(z[i]) { step } else { f64::NAN };
                    is_final[i] = f64::from(is_last);
                }
                (next, is_final)
            },
        )
    }
}

/// Writes P(Z <= z) to `below` and P(Z > z) to `above`, which holds z on entry.
/// The base distribution is the normal, for which `shapes` is not read, or an iterative one.
pub fn compute_tails(base: Base, shapes: &[Shape], below: &mut [f64], above: &mut [f64]) {
    if base == Base::Normal {
        return vectorised(
            #[inline(always)]
            move || {
                for (below, above) in below.iter_mut().zip(above) {
                    let z = *above;
                    let tail = scaled_normal_tail(z.abs()) * simd::exp(-0.5 * z * z);
                    (*below, *above) = if z > 0.0 { (1.0 - tail, tail) } else { (tail, 1.0 - tail) };
                }
            },
        );
    }
    let groups =
        shapes.chunks(GROUP_SIZE).zip(below.chunks_mut(GROUP_SIZE)).zip(above.chunks_mut(GROUP_SIZE));
    for ((shapes, below), above) in groups {
        let group = GroupInput::gather(shapes.iter().zip(above.iter().copied())).evaluate(base);
        for (i, shape) in shapes.iter().enumerate() {
            (below[i], above[i]) = if group.below[i] > 0.0 {
                (group.below[i], group.above[i])
            } else {
                let point = shape.evaluate(above[i]);
                (point.log_below.exp(), point.log_above.exp())
            };
        }
    }
}

/// Overwrites finite log odds with their quantiles. Rows that all have one shape may share a `table`.
/// The base distribution is the normal, for which `shapes` is not read, or an iterative one.
pub fn compute_quantiles(base: Base, shapes: &[Shape], table: Option<&QuantileTable>, values: &mut [f64]) {
    let is_mostly_tabulated =
        || 8 * values.iter().filter(|value| value.abs() < TABLE_LIMIT).count() >= 7 * values.len();
    match table {
        _ if base == Base::Normal => interpolate_quantiles(&Shape::NORMAL, &NORMAL_TABLE, values),
        Some(table) if is_mostly_tabulated() => interpolate_quantiles(&shapes[0], table, values),
        _ => solve_quantiles(base, shapes, values),
    }
}

fn interpolate_quantiles(shape: &Shape, table: &QuantileTable, values: &mut [f64]) {
    vectorised(
        #[inline(always)]
        move || {
            for value in values {
                if value.abs() < TABLE_LIMIT {
                    *value = table.interpolate(*value);
                } else if value.is_finite() {
                    *value = compute_quantile(shape, *value);
                }
            }
        },
    )
}

fn solve_quantiles(base: Base, shapes: &[Shape], values: &mut [f64]) {
    // The index and current iterate of each unsolved row. Its log odds stay in `values` meanwhile.
    let mut pending = Vec::with_capacity(values.len());
    vectorised(
        #[inline(always)]
        || {
            for (row, &value) in values.iter().enumerate() {
                if value.is_finite() {
                    pending.push((row, estimate_normal_quantile(value)));
                }
            }
        },
    );
    for round in 0..MAX_ROUNDS {
        let mut remaining = Vec::new();
        for rows in pending.chunks(GROUP_SIZE) {
            let mut group = GroupInput::gather(rows.iter().map(|&(row, z)| (&shapes[row], z)));
            let mut log_odds = MISSING;
            for (target, &(row, _)) in log_odds.iter_mut().zip(rows) {
                *target = values[row];
            }
            if round == 0 {
                group.z = group.estimate_quantiles(base, &log_odds);
            }
            let (next, is_final) = group.evaluate(base).advance_quantiles(&group.z, &log_odds);
            for (i, &(row, _)) in rows.iter().enumerate() {
                if is_final[i] > 0.0 {
                    values[row] = next[i];
                } else if next[i].is_finite() && round + 1 < MAX_ROUNDS {
                    remaining.push((row, next[i]));
                } else {
                    values[row] = compute_quantile(&shapes[row], log_odds[i]);
                }
            }
        }
        pending = remaining;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batched_and_tabulated_quantiles_invert_the_scalar_tails() {
        let log_odds: Vec<_> = (-45..45).map(|step| f64::from(step) * 0.97).collect();
        for base in [Base::Normal, Base::Gamma, Base::InverseGaussian, Base::Student, Base::Beta] {
            for a in [0.4, 3.0, 250.0] {
                let shape = Shape::new(base, a, 7.0);
                for table in [None, Some(&QuantileTable::new(&shape))] {
                    let mut quantiles = log_odds.clone();
                    compute_quantiles(base, &vec![shape; log_odds.len()], table, &mut quantiles);
                    for (z, expected) in quantiles.into_iter().zip(&log_odds) {
                        let point = shape.evaluate(z);
                        let actual = point.log_below - point.log_above;
                        assert!((actual - expected).abs() < 1e-8, "{base:?} {a}: {actual} for {expected}");
                    }
                }
            }
        }
    }
}
