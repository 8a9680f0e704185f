//! Minimisation in one dimension.

/// The index of the minimum; the first, if several tie.
pub fn find_argmin(values: impl Iterator<Item = f64>) -> usize {
    values.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index)
}

/// The minimiser of `function` between `low` and `high`, by golden-section search. It may be a bound.
pub fn minimise(mut low: f64, mut high: f64, tolerance: f64, mut function: impl FnMut(f64) -> f64) -> f64 {
    const INVERSE_GOLDEN_RATIO: f64 = std::f64::consts::GOLDEN_RATIO - 1.0;
    let (mut left, mut right) =
        (high - INVERSE_GOLDEN_RATIO * (high - low), low + INVERSE_GOLDEN_RATIO * (high - low));
    let (mut left_value, mut right_value) = (function(left), function(right));
    while high - low > tolerance {
        if left_value < right_value {
            (high, right, right_value) = (right, left, left_value);
            left = high - INVERSE_GOLDEN_RATIO * (high - low);
            left_value = function(left);
        } else {
            (low, left, left_value) = (left, right, right_value);
            right = low + INVERSE_GOLDEN_RATIO * (high - low);
            right_value = function(right);
        }
    }
    low.midpoint(high)
}
