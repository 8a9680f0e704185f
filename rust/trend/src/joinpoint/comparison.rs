//! Permutation tests of whether two series coincide or run parallel (Kim, Fay, Yu, Barrett and Feuer 2004).

use rand::RngExt;

use super::problem::{Layout, Problem, Series};
use crate::resampling::{compute_p_value, resample};
use crate::search::{NO_LIMIT, Search};
use epiknot_numerics::linalg::dot;
use epiknot_numerics::{Control, Error, Result};

/// The joinpoints of parallel lines are searched at shifts this many thirds of a standard error from the best.
const SHIFTS: i32 = 20;

/// The two series and, last, their weighted mean.
struct Pair<'a> {
    problems: [Problem<'a>; 3],
    knots: usize,
    /// The second series' fraction of the weight at each x, and the weight of the difference there.
    weight_fractions: Vec<f64>,
    difference_weights: Vec<f64>,
}

/// One broken line for both series; if parallel, the second lies a fitted shift above it.
///
/// Its SSE is that of the series' differences about the shift, plus that of their weighted mean. Resampling leaves
/// the mean alone, so the search is done once: each set of joinpoints leaves a parabola in the shift.
struct CommonModel {
    parallel: bool,
    /// The origin of shifts, which avoids cancellation.
    centre: f64,
    /// With the mean's residuals a - shift b: the joinpoints, and a'a, a'b and b'b.
    parabolas: Vec<(Vec<usize>, [f64; 3])>,
}

impl CommonModel {
    fn new(
        pair: &Pair,
        search: &mut Search,
        first: &[f64],
        differences: &[f64],
        parallel: bool,
    ) -> Result<Self> {
        let (pooled, weights) = (&pair.problems[2], &pair.difference_weights);
        let total: f64 = weights.iter().sum();
        let centre = if parallel { dot(weights, differences) / total } else { 0.0 };
        let response_at = |shift: f64| {
            let mean = |row: usize| first[row] + pair.weight_fractions[row] * (differences[row] - shift);
            pooled.transform_response(&(0..first.len()).map(mean).collect::<Vec<_>>())
        };
        let per_shift = pair
            .weight_fractions
            .iter()
            .zip(pooled.series.sqrt_weight)
            .map(|(fraction, sqrt_weight)| fraction * sqrt_weight / pooled.unit);
        let columns = [response_at(centre), per_shift.collect()];
        let mut add = |common: &mut Self, shift: f64| {
            pooled.load(search, &response_at(shift));
            search.minimise_sse(pair.knots)?;
            let knots = search.get_knots().to_vec();
            if common.parabolas.iter().all(|(visited, _)| *visited != knots) {
                let [a, b] = columns.each_ref().map(|column| {
                    pooled.load(search, column);
                    pooled.fit(search, column, &knots).1
                });
                let sums = [dot(&a, &a), dot(&a, &b), dot(&b, &b)].map(|sum| sum * pooled.unit * pooled.unit);
                common.parabolas.push((knots, sums));
            }
            Ok(())
        };
        let mut common = Self { parallel, centre, parabolas: Vec::new() };
        add(&mut common, centre)?;
        if !parallel {
            return Ok(common);
        }
        // Ends when no shift near the best finds new joinpoints, of which there are finitely many.
        loop {
            let ((sse, shift), previous_count) = (common.fit(weights, differences), common.parabolas.len());
            let flipped = weights
                .iter()
                .zip(differences)
                .map(|(weight, deviation)| (weight * (deviation - shift)).powi(2));
            let error =
                (flipped.sum::<f64>().sqrt() / total).max((sse / (2 * weights.len()) as f64 / total).sqrt());
            (-SHIFTS..=SHIFTS)
                .try_for_each(|step| add(&mut common, shift + f64::from(step) * error / 3.0))?;
            if common.parabolas.len() == previous_count {
                break;
            }
        }
        Ok(common)
    }

    /// The minimum SSE with these differences between the series, and its shift.
    fn fit(&self, weights: &[f64], differences: &[f64]) -> (f64, f64) {
        let (mut total, mut sum, mut squares) = (0.0, 0.0, 0.0);
        for (weight, difference) in weights.iter().zip(differences) {
            let deviation = difference - self.centre;
            (total, sum, squares) =
                (total + weight, sum + weight * deviation, squares + weight * deviation * deviation);
        }
        let fits = self.parabolas.iter().map(|(_, [aa, ab, bb])| {
            let shift = if self.parallel { (sum + ab) / (total + bb) } else { 0.0 };
            (squares + aa - shift * (sum + ab), self.centre + shift)
        });
        fits.fold((f64::INFINITY, 0.0), |best, fit| if fit.0 < best.0 { fit } else { best })
    }
}

impl Pair<'_> {
    /// The SSE of a broken line for each series, if it is below `limit`.
    fn compute_separate_sse(
        &self,
        searches: &mut [Search; 3],
        z: &[Vec<f64>; 2],
        limit: f64,
    ) -> Result<Option<f64>> {
        let mut total = 0.0;
        for ((problem, search), z) in self.problems.iter().zip(searches).zip(z) {
            let unit = problem.unit * problem.unit;
            problem.load(search, &problem.transform_response(z));
            let Some(sse) = search.minimise_sse_below(self.knots, ((limit - total) / unit).min(NO_LIMIT))?
            else {
                return Ok(None);
            };
            total += sse * unit;
        }
        Ok(Some(total))
    }
}

/// For coincidence and then parallelism: the common model's SSE over that of separate models with
/// `knots` joinpoints each, and its p-value. The two series have the same x.
pub fn compare_series(
    series: [Series; 2],
    layout: &Layout,
    knots: usize,
    permutations: usize,
    seed: u64,
    control: &Control,
) -> Result<Vec<[f64; 2]>> {
    let [first, second] = series;
    let sqrt_weight: Vec<f64> =
        first.sqrt_weight.iter().zip(second.sqrt_weight).map(|(a, b)| a.hypot(*b)).collect();
    let weight_fractions: Vec<f64> =
        second.sqrt_weight.iter().zip(&sqrt_weight).map(|(single, both)| (single / both).powi(2)).collect();
    let difference_weights = first
        .sqrt_weight
        .iter()
        .zip(&weight_fractions)
        .map(|(single, fraction)| single * single * fraction)
        .collect();
    let problem = |series| Problem::new(series, layout, 0.0);
    let problems =
        [problem(first)?, problem(second)?, problem(Series { sqrt_weight: &sqrt_weight, ..first })?];
    if knots > problems[0].grid.get_max_knots() || problems[0].get_df(knots) < 1.0 {
        return Err(Error::Data(format!(
            "The {} values of x that the series share leave no room for {knots} joinpoints. Lower n_knots.",
            first.x.len()
        )));
    }
    let pair = Pair { problems, knots, weight_fractions, difference_weights };
    let searches = || pair.problems.each_ref().map(|problem| Search::new(&problem.grid, control));
    let observed = series.map(|series| series.z.to_vec());
    let separate = pair
        .compute_separate_sse(&mut searches(), &observed, f64::INFINITY)?
        .ok_or_else(|| Error::Data("The weights or the spacing of x are too uneven for the knot search: no placement has a finite SSE.".into()))?;
    let rounding = pair.problems[..2].iter().map(|problem| {
        problem.compute_rounding_sse().max(problem.create_search(control).get_resolution())
            * problem.unit
            * problem.unit
    });
    if separate <= rounding.sum() {
        return Err(Error::Data(
            "Both series are fitted exactly, so there is no error to test against.".into(),
        ));
    }
    let differences: Vec<f64> = first.z.iter().zip(second.z).map(|(first, second)| second - first).collect();
    let test = |parallel: bool| {
        let common = CommonModel::new(&pair, &mut searches()[2], first.z, &differences, parallel)?;
        let (sse, shift) = common.fit(&pair.difference_weights, &differences);
        let statistic = sse / separate;
        let size = if parallel { (first.x.len() as f64 / (first.x.len() - 1) as f64).sqrt() } else { 1.0 };
        let as_extreme = resample(permutations, seed, control, searches, |searches, rng| {
            // The difference is independent of the weighted mean, however unequal the series' precision.
            let (mut z, mut flipped) = (observed.clone(), differences.clone());
            for (row, fraction) in pair.weight_fractions.iter().enumerate() {
                let change = (differences[row] - shift) * (if rng.random() { size } else { -size } - 1.0);
                z[0][row] -= fraction * change;
                z[1][row] += (1.0 - fraction) * change;
                flipped[row] += change;
            }
            let limit = common.fit(&pair.difference_weights, &flipped).0 / (statistic - 1e-9);
            Ok(pair.compute_separate_sse(searches, &z, limit)?.is_some())
        })?;
        Ok([statistic, compute_p_value(&as_extreme)])
    };
    [false, true].into_iter().map(test).collect()
}
