//! Tests of whether a fit needs one more knot: Davies (1987, 2002) and Muggeo's (2016) score test.

use std::f64::consts::PI;

use super::data::Covariate;
use super::family::Family;
use super::inference::{Covariance, compute_slope_change_variance};
use super::model::{Model, State};
use super::options::TestKind;
use super::solver::Solver;
use crate::probability::compute_two_sided_p_value;
use epiknot_numerics::Result;
use epiknot_numerics::linalg::dot;
use epiknot_numerics::special::gamma::ln_gamma_ratio;

const TRIAL_LOCATION_COUNT: usize = 10;

/// All NaN if the data leave nothing to test.
pub struct KnotTest {
    pub statistic: f64,
    pub p_value: f64,
    /// The trial location with the strongest evidence, on the scaled data; Davies only.
    pub location: f64,
}

const NONE: KnotTest = KnotTest { statistic: f64::NAN, p_value: f64::NAN, location: f64::NAN };

pub fn test_additional_knot(model: &Model, null: &State, kind: TestKind) -> Result<KnotTest> {
    match kind {
        _ if model.is_perfect(null) || model.data.distinct_x.len() < 3 => Ok(NONE),
        TestKind::Davies => run_davies_test(model, null),
        TestKind::Score => Ok(run_score_test(model, null).unwrap_or(NONE)),
    }
}

/// Maximum likelihood takes a negative binomial's sigma too small and as known, so its tests are made as if
/// the variance were estimated as a normal one's is.
fn get_dispersion_and_df(model: &Model, covariance: &Covariance, knots: usize) -> (f64, f64) {
    if model.likelihood.family != Family::NegativeBinomial || model.is_clustered() {
        return (covariance.dispersion, covariance.df);
    }
    let df = model.get_df(knots).max(1.0);
    (model.data.get_row_count() as f64 / df, df)
}

fn iterate_trial_locations(first: f64, last: f64) -> impl Iterator<Item = f64> {
    (0..TRIAL_LOCATION_COUNT)
        .map(move |step| first + (last - first) * step as f64 / (TRIAL_LOCATION_COUNT - 1) as f64)
}

fn run_davies_test(model: &Model, null: &State) -> Result<KnotTest> {
    let (data, distinct_x) = (model.data, model.data.distinct_x.len());
    // From the second row to the last but one.
    let inward = |x_index: usize| usize::from(data.get_rows(x_index..x_index + 1).len() == 1);
    let locations = iterate_trial_locations(
        data.distinct_x[inward(0)],
        data.distinct_x[distinct_x - 1 - inward(distinct_x - 1)],
    );
    let (mut trials, mut df) = (Vec::new(), f64::INFINITY);
    for location in locations.filter(|&location| location > 1e-12 && location < 1.0 - 1e-12) {
        let mut knots = null.curve.knots.clone();
        let index = knots.partition_point(|knot| knot.location < location);
        knots.insert(index, data.create_fixed_knot(location));
        if !knots.is_sorted_by_key(|knot| knot.cut) {
            continue;
        }
        let Some(fit) = model.converge(&knots, null, None)? else { continue };
        let covariance = model.compute_covariance(&fit, &knots);
        let (dispersion, trial_df) = get_dispersion_and_df(model, &covariance, knots.len());
        let change = fit.curve.lines[index + 1][1] - fit.curve.lines[index][1];
        let statistic = if model.likelihood.family == Family::Normal || model.is_clustered() {
            change / compute_slope_change_variance(&covariance.matrix, index).sqrt()
        } else {
            ((null.quality.objective - fit.quality.objective).max(0.0) / dispersion).sqrt().copysign(change)
        };
        if !statistic.is_nan() {
            trials.push((location, statistic.clamp(-1e150, 1e150)));
            df = trial_df;
        }
    }
    let Some(&(location, statistic)) = trials.iter().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs())) else {
        return Ok(NONE);
    };
    let variation = |of: &dyn Fn(f64) -> f64| {
        trials.array_windows().map(|[(_, before), (_, after)]| (of(*after) - of(*before)).abs()).sum::<f64>()
    };
    let crossings = if df.is_finite() {
        let gammas = ln_gamma_ratio(0.5 * df, 0.5) + 0.5 * (0.5 * df).ln();
        let tail = gammas - 0.5 * (df - 1.0) * (statistic * statistic / df).ln_1p();
        variation(&|t| (t.abs() / df.sqrt()).atan()) * tail.exp() / PI.sqrt()
    } else {
        variation(&|z| z) * (-0.5 * statistic * statistic).exp() / (2.0 * PI).sqrt()
    };
    Ok(KnotTest {
        statistic,
        p_value: (compute_two_sided_p_value(statistic, df) + crossings).min(1.0),
        location,
    })
}

/// The score test of one more covariate: the hinge, averaged over the trial locations.
fn run_score_test(model: &Model, null: &State) -> Option<KnotTest> {
    let (data, knots) = (model.data, &null.curve.knots);
    let mut hinge = vec![0.0; data.get_row_count()];
    data.for_each_row(&[], |row, _, x| {
        hinge[row] = iterate_trial_locations(0.0, 1.0).map(|location| (x - location).max(0.0)).sum()
    });
    let hinge = Covariate::new(hinge.into_iter());
    let working = model.build_working_problem(null, 1.0, Some(&hinge));
    let mut solver = Solver::new(&working);
    let (effect, inverse) =
        (*solver.solve_curve(knots)?.coefficients.last()?, solver.compute_covariance(knots)?);
    let null_covariance = model.compute_covariance(null, knots);
    let (size, (dispersion, df)) =
        (inverse.len().isqrt(), get_dispersion_and_df(model, &null_covariance, knots.len()));
    let variance = if model.is_clustered() {
        let (weights, residuals) = model.likelihood.linearise(&null.eta, null.quality.nuisance);
        // The last row of the inverse holds each column's part in the effect.
        let (parts, mut influence) = (&inverse[(size - 1) * size..], vec![0.0; data.group_count]);
        data.for_each_row(knots, |row, index, distance| {
            let covariates = data.covariates.iter().chain([&hinge]).zip(&parts[2 * knots.len() + 2..]);
            let part: f64 = covariates.map(|(covariate, part)| part * covariate.values[row]).sum();
            influence[data.groups[row] as usize] +=
                weights[row] * residuals[row] * (part + parts[2 * index] + parts[2 * index + 1] * distance);
        });
        dot(&influence, &influence)
    } else {
        inverse[size * size - 1] * dispersion
    };
    let statistic = effect / variance.sqrt();
    Some(KnotTest { statistic, p_value: compute_two_sided_p_value(statistic, df), location: f64::NAN })
}
