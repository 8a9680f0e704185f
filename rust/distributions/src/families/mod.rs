//! The distributions of a response, in the parameters of R's gamlss and GJRM.
//!
//! Each is written once as a [`Distribution`]. [`Family`] picks one at run time and evaluates it, with
//! its derivatives in the linear predictors, on a block of rows.

pub mod counts;
mod definition;
mod distribution;
mod location;
mod skewed;
mod table;

pub use definition::{Definition, Interval, Sampling, Scale, Transform};
pub use distribution::{Distribution, Point, Rows};
pub use table::Family;

#[cfg(test)]
mod tests {
    use super::*;
    use epiknot_numerics::autodiff::{BLOCK, row_block};

    /// The lanes' first row for the log density, the lower tail and the upper tail.
    fn evaluate(family: Family, y: f64, eta: [f64; 3]) -> [Vec<f64>; 3] {
        let eta = eta.map(|value| [value; BLOCK]);
        let rows = Rows { y: &[y], trials: Some(&[9.0]), eta: &eta };
        let [mut density, mut lower, mut upper] = [[[0.0; BLOCK]; 10]; 3];
        family.log_density(rows, &mut density);
        family.log_tails(rows, &mut lower, &mut upper);
        [density, lower, upper].map(|lanes| lanes.iter().map(|lane| lane[0]).collect())
    }

    fn list_cases() -> impl Iterator<Item = (Family, f64, [f64; 3])> {
        Family::ALL.iter().flat_map(|&family| {
            let points = if family.is_discrete() { [0.0, 2.0, 7.0] } else { [0.1, 0.6, 0.9] };
            let etas = [[0.6, -0.4, 0.8], [0.3, 0.5, -0.6], [0.7, 0.0, 0.0]];
            points.into_iter().flat_map(move |y| etas.map(|eta| (family, y, eta)))
        })
    }

    #[test]
    fn the_density_is_the_slope_of_the_distribution_function() {
        for (family, y, eta) in list_cases() {
            let [density, lower, upper] = evaluate(family, y, eta).map(|lanes| lanes[0].exp());
            let below = |y| evaluate(family, y, eta)[1][0].exp();
            let slope = if family.is_discrete() {
                lower - below(y - 1.0)
            } else {
                (below(y + 1e-6) - below(y - 1e-6)) / 2e-6
            };
            assert!((slope - density).abs() < 1e-7, "{family:?} at {y}, {eta:?}: {slope} for {density}");
            assert!((lower + upper - 1.0).abs() < 1e-13, "{family:?} at {y}, {eta:?}");
        }
    }

    #[test]
    fn derivatives_equal_finite_differences() {
        for (family, y, eta) in list_cases() {
            let count = family.parameter_count();
            let exact = evaluate(family, y, eta);
            for i in 0..count {
                let [before, after] = [-1e-5, 1e-5].map(|step| {
                    let mut moved = eta;
                    moved[i] += step;
                    evaluate(family, y, moved)
                });
                let second =
                    (0..count).map(|j| (row_block::gradient_lane(j), row_block::hessian_lane(count, i, j)));
                for (from, to) in second.chain([(0, row_block::gradient_lane(i))]) {
                    for kind in 0..3 {
                        let (slope, actual) =
                            ((after[kind][from] - before[kind][from]) / 2e-5, exact[kind][to]);
                        assert!(
                            (slope - actual).abs() < 1e-6 * (1.0 + actual.abs()),
                            "{family:?} at {y}, {eta:?}, kind {kind}, lane {to}: {actual} for {slope}"
                        );
                    }
                }
            }
        }
    }
}
