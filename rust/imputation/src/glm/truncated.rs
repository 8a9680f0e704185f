//! The quantile of one row's distribution, truncated to an interval.

use epiknot_distributions::families::{Family, Rows, Sampling, Transform};
use epiknot_distributions::quantiles::{Shape, compute_quantile};
use epiknot_numerics::autodiff::{BLOCK, Lane, row_block};

/// Every integer up to this is a float.
const MAX_COUNT: f64 = (1u64 << 53) as f64;

/// ln P(Y <= y) and ln P(Y > y).
type LogTails = [f64; 2];
const BELOW_SUPPORT: LogTails = [f64::NEG_INFINITY, 0.0];
const ABOVE_SUPPORT: LogTails = [0.0, f64::NEG_INFINITY];

/// A family, with the buffers that its block interface needs.
pub struct TruncatedFamily {
    family: Family,
    eta: [Lane; 3],
    tails: [[Lane; row_block::lane_count(3)]; 2],
}

impl TruncatedFamily {
    pub fn new(family: Family) -> Self {
        Self { family, eta: [[0.0; BLOCK]; 3], tails: [[[0.0; BLOCK]; _]; 2] }
    }

    /// Returns the quantile at `probability` within (lower, upper], for the linear predictors `eta`.
    pub fn compute_quantile(&mut self, eta: [f64; 3], bounds: [f64; 2], probability: f64) -> f64 {
        match &self.family.definition().sampling {
            Some(sampling) => compute_continuous_quantile(self.family, sampling, eta, bounds, probability),
            None => {
                self.eta.iter_mut().zip(eta).for_each(|(lane, value)| lane[0] = value);
                self.search_count_quantile(bounds, probability)
            }
        }
    }

    fn compute_log_tails(&mut self, count: f64) -> LogTails {
        if count < 0.0 {
            return BELOW_SUPPORT;
        }
        if count >= get_maximum(self.family) {
            return ABOVE_SUPPORT;
        }
        let [below, above] = &mut self.tails;
        self.family.log_tails(Rows { y: &[count], trials: None, eta: &self.eta }, below, above);
        [below[0][0], above[0][0]]
    }

    /// An exponential search from the lower bound, then bisection.
    fn search_count_quantile(&mut self, [lower, upper]: [f64; 2], probability: f64) -> f64 {
        let target =
            interpolate_log_odds(self.compute_log_tails(lower), self.compute_log_tails(upper), probability);
        let (mut low, mut high) = (lower.max(-1.0), upper.min(get_maximum(self.family)).min(MAX_COUNT));
        let mut stride = 1.0_f64;
        while high - low > 1.0 {
            let count = low + stride.min(((high - low) / 2.0).floor());
            let [below, above] = self.compute_log_tails(count);
            if below - above >= target {
                high = count;
            } else {
                (low, stride) = (count, 2.0 * stride);
            }
        }
        high
    }
}

/// The upper limit of the support. A binomial response has one trial.
pub fn get_maximum(family: Family) -> f64 {
    match family {
        Family::Binomial | Family::BinomialProbit | Family::BinomialCloglog => 1.0,
        _ => family.definition().support.1,
    }
}

/// The log odds of the cumulative probability that lies the `fraction` of the way from `start` to `end`.
fn interpolate_log_odds(start: LogTails, end: LogTails, fraction: f64) -> f64 {
    let [below, above] = [0, 1].map(|side| {
        let (first, second) = (start[side] + (-fraction).ln_1p(), end[side] + fraction.ln());
        first.max(second) + (-(first - second).abs()).exp().ln_1p()
    });
    below - above
}

fn compute_continuous_quantile(
    family: Family,
    sampling: &Sampling,
    eta: [f64; 3],
    bounds: [f64; 2],
    probability: f64,
) -> f64 {
    let definition = family.definition();
    let mut parameters = [[0.0]; 4];
    for (index, (&link, &(minimum, maximum))) in
        definition.links.iter().zip(sampling.parameter_ranges).enumerate()
    {
        let value = match link {
            "log" => eta[index].exp(),
            "logit" => 1.0 / (1.0 + (-eta[index]).exp()),
            _ => eta[index],
        };
        parameters[index] = [value.clamp(minimum.next_up(), maximum.next_down())];
    }
    (sampling.convert_parameters)(parameters.each_mut().map(|column| &mut column[..]));
    let [[centre], [scale], [a], [b]] = parameters;
    let shape = Shape::new(sampling.base, a, b);

    let (lower, upper) = (bounds[0].max(definition.support.0), bounds[1].min(definition.support.1));
    let [start, end] = [lower, upper].map(|x| {
        let z = match sampling.transform {
            Transform::Linear => (x - centre) / scale,
            Transform::Exponential => (x / centre).ln() / scale,
            Transform::BoxCox => (a * (x / centre).ln()).exp_m1() / (a * scale),
            Transform::Hyperbolic => ((x - centre) / scale).asinh(),
            Transform::Logit => (x / centre * (1.0 - centre) / (1.0 - x)).ln(),
        };
        if z.is_infinite() {
            return if z < 0.0 { BELOW_SUPPORT } else { ABOVE_SUPPORT };
        }
        let evaluation = shape.evaluate(z);
        [evaluation.log_below, evaluation.log_above]
    });
    let log_odds = interpolate_log_odds(start, end, probability);
    if !log_odds.is_finite() {
        // The interval's log probability overflows, so its mass is at the end nearer the centre.
        return centre.max(lower).min(upper);
    }
    let z = compute_quantile(&shape, log_odds);
    let x = match sampling.transform {
        Transform::Linear => centre + scale * z,
        Transform::Exponential => centre * (scale * z).exp(),
        Transform::BoxCox => centre * ((a * scale * z).max(-1.0).ln_1p() / a).exp(),
        Transform::Hyperbolic => centre + scale * z.sinh(),
        Transform::Logit => centre / (centre + (1.0 - centre) * (-z).exp()),
    };
    x.clamp(lower, upper)
}
