//! Posterior quantiles and tail probabilities of the reported quantities.

use super::draws::Draws;

#[derive(Clone, Copy)]
pub enum Quantity {
    /// The average slope over a window.
    Slope {
        start: f64,
        end: f64,
    },
    /// The average slope after `knot`, minus that before it.
    Change {
        start: f64,
        knot: f64,
        end: f64,
    },
    /// The value at x = 0 of the line from the curve at `start` with the window's average slope.
    Intercept {
        start: f64,
        end: f64,
    },
    Jump,
    /// The location of a change of slope with the given `sign`.
    Knot {
        start: f64,
        end: f64,
        sign: f64,
    },
    Trend {
        x: f64,
    },
    Forecast {
        x: f64,
        step_count: i32,
    },
}

/// All fields are NaN if no draw defines the quantity.
pub struct Summary {
    pub lower: f64,
    pub median: f64,
    pub upper: f64,
    /// The probabilities of a value of at most 0, and of at least 0. One is added to each count and to the total.
    pub tails: [f64; 2],
}

impl Quantity {
    pub fn summarise(self, draws: &Draws, level: f64) -> Summary {
        let mut values = self.evaluate(draws);
        let count = values.len();
        if count == 0 {
            return Summary { lower: f64::NAN, median: f64::NAN, upper: f64::NAN, tails: [f64::NAN; 2] };
        }
        let tails = [1.0, -1.0].map(|sign| {
            (1 + values.iter().filter(|&&value| sign * value <= 0.0).count()) as f64 / (1 + count) as f64
        });
        let rank = (((count + 1) as f64 * 0.5 * (1.0 - level) + 1e-9) as usize).saturating_sub(1);
        let (below, &mut median, above) = values.select_nth_unstable_by(count / 2, f64::total_cmp);
        let select = |part: &mut [f64], index: usize| {
            if index < part.len() { *part.select_nth_unstable_by(index, f64::total_cmp).1 } else { median }
        };
        let upper_index = above.len().wrapping_sub(rank + 1);
        Summary { lower: select(below, rank), median, upper: select(above, upper_index), tails }
    }

    fn evaluate(self, draws: &Draws) -> Vec<f64> {
        let subtract = |first: Vec<f64>, factor: f64, second: Vec<f64>| {
            first.iter().zip(second).map(|(first, second)| first - factor * second).collect()
        };
        match self {
            Self::Slope { start, end } => draws.compute_slopes(start, end),
            Self::Change { start, knot, end } => {
                subtract(draws.compute_slopes(knot, end), 1.0, draws.compute_slopes(start, knot))
            }
            Self::Intercept { start, end } => {
                subtract(draws.compute_levels(start), start, draws.compute_slopes(start, end))
            }
            Self::Jump => draws.compute_jumps(),
            Self::Knot { start, end, sign } => draws.locate_knots(start, end, sign),
            Self::Trend { x } => draws.compute_trend(x),
            Self::Forecast { x, step_count } => draws.compute_forecasts(x, step_count),
        }
    }
}
