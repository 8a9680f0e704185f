use epiknot_distributions::families::{Family, Rows as FamilyRows};
use epiknot_numerics::autodiff::BLOCK;
use ndarray::Array2;
use rand_distr::StandardNormal;

use super::design::standardise_design;
use super::links::{LevelModel, Multinomial, ProportionalOdds, Rows};
use super::newton::Objective;
use super::truncated::TruncatedFamily;
use super::*;

fn draw_normal_columns(column_count: usize, row_count: usize, stream: &mut Stream) -> Vec<Vec<f64>> {
    (0..column_count).map(|_| (0..row_count).map(|_| stream.sample(StandardNormal)).collect()).collect()
}

#[test]
fn derivatives_equal_finite_differences() {
    let (control, mut stream) = (Control::default(), create_stream(1, &[]));
    let columns = draw_normal_columns(2, BLOCK, &mut stream);
    let fit_rows: Vec<u32> = (0..BLOCK as u32).collect();
    let design = Design { columns: &[&columns[0], &columns[1]], fit_rows: &fit_rows, missing_rows: &[] };
    let [matrix, _] = standardise_design(&design, &control).unwrap();
    let rows = [Rows {
        codes: std::array::from_fn(|_| stream.random_range(0..5)),
        weights: std::array::from_fn(|_| stream.random()),
    }];
    let models: [(&mut dyn LevelModel, usize); 2] =
        [(&mut Multinomial::new(5), 12), (&mut ProportionalOdds::new(), 6)];
    for (model, count) in models {
        let coefficients: Vec<f64> =
            (0..count).map(|index| 5.0 * index as f64 / count as f64 - 1.0).collect();
        // Near its centre, the prior has the curvature of its minoriser.
        let prior_means: Vec<f64> =
            coefficients[..3 * model.predictor_count()].iter().map(|value| value - 0.5).collect();
        let mut objective =
            Objective { model, matrix: &matrix, rows: &rows, prior_means: &prior_means, control: &control };
        let mut information = Array2::zeros((count, count));
        let (_, gradient) = objective.evaluate(&coefficients, Some(&mut information)).unwrap();
        // The step is long, since the predictors have single precision.
        for i in 0..count {
            let [before, after] = [-1e-2, 1e-2].map(|step| {
                let mut shifted = coefficients.clone();
                shifted[i] += step;
                objective.evaluate(&shifted, None).unwrap()
            });
            assert!(((after.0 - before.0) / 2e-2 - gradient[i]).abs() < 0.05, "gradient {i} of {count}");
            for j in i..count {
                let expected = (before.1[j] - after.1[j]) / 2e-2;
                assert!((information[(i, j)] - expected).abs() < 0.05, "information ({i}, {j}) of {count}");
            }
        }
    }
}

#[test]
fn truncated_quantiles_invert_the_distribution_function() {
    let eta = [0.6, -0.4, 0.8];
    for &family in Family::ALL {
        let compute_cdf = |y: f64| {
            if y.is_infinite() {
                return f64::from(y > 0.0);
            }
            let [mut below, mut above] = [[[0.0; BLOCK]; 10]; 2];
            let rows = FamilyRows { y: &[y], trials: None, eta: &eta.map(|value| [value; BLOCK]) };
            family.log_tails(rows, &mut below, &mut above);
            below[0][0].exp()
        };
        let [lower, upper] = if family.is_discrete() { [0.0, 3.0] } else { [0.3, 0.9] };
        for bounds in [[f64::NEG_INFINITY, f64::INFINITY], [lower, f64::INFINITY], [lower, upper]] {
            for probability in [0.01, 0.4, 0.97] {
                let quantile = TruncatedFamily::new(family).compute_quantile(eta, bounds, probability);
                let expected =
                    (1.0 - probability) * compute_cdf(bounds[0]) + probability * compute_cdf(bounds[1]);
                let is_quantile = match family.is_discrete() {
                    true => compute_cdf(quantile - 1.0) < expected && expected <= compute_cdf(quantile),
                    false => (compute_cdf(quantile) - expected).abs() < 1e-8,
                };
                assert!(is_quantile, "{family:?} in {bounds:?} at {probability}: {quantile}");
            }
        }
    }
}

#[test]
fn every_family_recovers_the_mean_of_censored_values() {
    let (control, mut stream) = (Control::default(), create_stream(2, &[]));
    let x = draw_normal_columns(1, 500, &mut stream).remove(0);
    for &family in Family::ALL.iter().filter(|family| !family.name().starts_with("binomial")) {
        let mut distribution = TruncatedFamily::new(family);
        let unbounded = [f64::NEG_INFINITY, f64::INFINITY];
        let values: Vec<f64> = x
            .iter()
            .map(|x| distribution.compute_quantile([1.5 + 0.2 * x, -0.7, 0.8], unbounded, stream.random()))
            .collect();
        // The lowest fifth lies below a detection limit. Sums of the bounded atan compare heavy tails too.
        let mut sorted = values.clone();
        sorted.sort_by(f64::total_cmp);
        let upper = vec![sorted[100]; 500];
        let (missing_rows, fit_rows): (Vec<u32>, Vec<u32>) =
            (0..500).partition(|&row| values[row as usize] <= upper[0]);
        let design = Design { columns: &[&x, &x], fit_rows: &fit_rows, missing_rows: &missing_rows };
        let response = Response { values: &values, lower: None, upper: Some(&upper) };
        let mut out = vec![0.0; missing_rows.len()];
        let mut sampler = create_sampler(family.name(), 0).unwrap();
        sampler.draw(&design, &response, &[], &mut stream, &mut out, &control).unwrap();
        assert!(out.iter().all(|&value| value <= upper[0]), "{family:?}");
        let differences: Vec<f64> = missing_rows
            .iter()
            .zip(&out)
            .map(|(&row, value)| value.atan() - values[row as usize].atan())
            .collect();
        let statistic =
            differences.iter().sum::<f64>() / differences.iter().map(|d| d * d).sum::<f64>().sqrt();
        // The coefficients' uncertainty inflates the variance of this statistic about twofold.
        assert!(statistic.abs() < 5.5, "{family:?}: {statistic}");
    }
}
