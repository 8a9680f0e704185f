//! The mode of a density and its Hessian: rounds of BFGS, preconditioned by finite-difference Hessians.

use linfa_linalg::eigh::Eigh;
use ndarray::{Array1, Array2};
use rayon::prelude::*;

use super::log_density::{LogDensity, WhiteningTransform, compute_norm};
use epiknot_numerics::{Control, Error, Result};

const MAX_ROUNDS: usize = 30;
const STEPS_PER_ROUND: usize = 25;
/// In standard deviations. The radius then grows to three times the longest accepted step.
const INITIAL_TRUST_RADIUS: f64 = 8.0;
/// In standard deviations.
const FINITE_DIFFERENCE_STEP: f64 = 1e-4;
/// The lower bound on an eigenvalue, which limits the rescaling of a flat direction in one round.
const MIN_CURVATURE: f64 = 1e-3;
/// The gradient is integrated, not the derivative of the integrated value, so the two may disagree by
/// this much for each standard deviation moved.
const QUADRATURE_TOLERANCE: f64 = 0.3;

pub struct Mode {
    /// Centred at the mode, with `factor * factor'` the inverse of minus the Hessian.
    pub transform: WhiteningTransform,
    pub value: f64,
    pub converged: bool,
}

/// Maximises from the centre of `transform` to within `tolerance` standard deviations of the mode.
/// With `warm_start`, `transform` already approximates the curvature, and the first Hessian is skipped.
pub fn find_mode(
    target: &dyn LogDensity,
    mut transform: WhiteningTransform,
    warm_start: bool,
    tolerance: f64,
    control: &Control,
) -> Result<Mode> {
    let origin = Array1::zeros(transform.get_dimension());
    for round in 0..MAX_ROUNDS {
        if warm_start || round > 0 {
            transform.centre =
                transform.unwhiten(&maximise_bfgs(target, &transform, 0.3 * tolerance, control)?);
        }
        let (value, gradient) = transform.evaluate(target, &origin, true);
        if !value.is_finite() {
            return Err(Error::Convergence(
                "The likelihood cannot be computed at the starting values. Look for extreme values in the data.".into(),
            ));
        }
        let (whitening, well_conditioned) = compute_whitening(target, &transform, &gradient, control)?;
        transform.factor = transform.factor.dot(&whitening);
        let converged = well_conditioned && compute_norm(&gradient.dot(&whitening)) < tolerance;
        if converged || round + 1 == MAX_ROUNDS {
            return Ok(Mode { transform, value, converged });
        }
    }
    unreachable!("the last round returns")
}

/// The symmetric inverse square root of the negative Hessian, and whether that is positive definite and
/// well conditioned.
fn compute_whitening(
    target: &dyn LogDensity,
    transform: &WhiteningTransform,
    gradient: &Array1<f64>,
    control: &Control,
) -> Result<(Array2<f64>, bool)> {
    let size = transform.get_dimension();
    let column = |axis: usize| {
        control.check()?;
        let x = Array1::from_shape_fn(size, |index| if index == axis { FINITE_DIFFERENCE_STEP } else { 0.0 });
        Ok(gradient - transform.evaluate(target, &x, false).1)
    };
    let columns: Vec<Array1<f64>> = (0..size).into_par_iter().map(column).collect::<Result<_>>()?;
    let curvature = Array2::from_shape_fn((size, size), |(i, j)| {
        (columns[i][j] + columns[j][i]) / (2.0 * FINITE_DIFFERENCE_STEP)
    });
    let is_finite = curvature.iter().all(|entry| entry.is_finite());
    let (values, vectors) = is_finite.then(|| curvature.eigh().ok()).flatten().ok_or_else(|| {
        Error::Convergence("The Hessian of the log-likelihood is not finite. Simplify the model.".into())
    })?;
    let well_conditioned = values.iter().all(|value| (MIN_CURVATURE..1.0 / MIN_CURVATURE).contains(value));
    // The symmetric root does not depend on the order or the signs of the eigenvectors.
    let scales = values.mapv(|value| value.abs().max(MIN_CURVATURE).sqrt());
    Ok(((&vectors / &scales).dot(&vectors.t()), well_conditioned))
}

/// BFGS from the origin, until the gradient is within `tolerance` or a new Hessian is due.
fn maximise_bfgs(
    target: &dyn LogDensity,
    transform: &WhiteningTransform,
    tolerance: f64,
    control: &Control,
) -> Result<Array1<f64>> {
    let size = transform.get_dimension();
    let (mut x, mut inverse_hessian) = (Array1::<f64>::zeros(size), Array2::<f64>::eye(size));
    let (mut value, mut gradient) = transform.evaluate(target, &x, true);
    let mut trust_radius = INITIAL_TRUST_RADIUS;
    for _ in 0..STEPS_PER_ROUND {
        let mut step = inverse_hessian.dot(&gradient);
        if gradient.dot(&step) < tolerance * tolerance {
            break;
        }
        step *= (trust_radius / compute_norm(&step)).min(1.0);
        let mut backtracking_steps = 0..40;
        let (next_value, next_gradient) = loop {
            control.check()?;
            let (next_value, next_gradient) = transform.evaluate(target, &(&x + &step), true);
            let (initial_slope, final_slope) = (gradient.dot(&step), next_gradient.dot(&step));
            let slack = QUADRATURE_TOLERANCE * compute_norm(&step).min(1.0) + 1e-12 * value.abs();
            if next_value > value + 1e-4 * initial_slope
                || (next_value > value - slack && final_slope > -0.9 * initial_slope)
            {
                break (next_value, next_gradient);
            }
            if backtracking_steps.next().is_none() {
                return Ok(x);
            }
            step *= 0.3;
        };
        trust_radius = trust_radius.max(3.0 * compute_norm(&step));
        let gradient_change = &gradient - &next_gradient;
        let curvature = gradient_change.dot(&step);
        if curvature > 1e-8 * compute_norm(&gradient_change) * compute_norm(&step) {
            let mapped = inverse_hessian.dot(&gradient_change);
            let weight = 1.0 + gradient_change.dot(&mapped) / curvature;
            inverse_hessian = Array2::from_shape_fn((size, size), |(i, j)| {
                inverse_hessian[(i, j)]
                    + (weight * step[i] * step[j] - mapped[i] * step[j] - step[i] * mapped[j]) / curvature
            });
        }
        (x, value, gradient) = (&x + &step, next_value, next_gradient);
    }
    Ok(x)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::log_density::examples::{LogGamma, create_identity_transform};
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 40, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn finds_the_mode_and_curvature(shapes in prop::collection::vec(0.1..5000.0, 1..8)) {
            let target = LogGamma(shapes.clone());
            let mode = find_mode(&target, create_identity_transform(shapes.len()), false, 1e-5, &Control::default()).unwrap();
            let covariance = mode.transform.factor.dot(&mode.transform.factor.t());
            prop_assert!(mode.converged);
            for (index, shape) in shapes.iter().enumerate() {
                prop_assert!((mode.transform.centre[index] - shape.ln()).abs() * shape.sqrt() < 2e-5);
                prop_assert!((covariance[(index, index)] * shape - 1.0).abs() < 1e-2);
            }
        }
    }
}
