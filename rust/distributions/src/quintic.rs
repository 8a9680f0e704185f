//! Quintic Hermite interpolation.

/// The coefficients, from the constant up, of the quintic on [0, 1] that has the given first three
/// Taylor coefficients at both ends.
pub fn fit_quintic([a, b, c]: [f64; 3], end: [f64; 3]) -> [f64; 6] {
    let (value, first, second) = (end[0] - a - b - c, end[1] - b - 2.0 * c, end[2] - c);
    let cubic = 10.0 * value - 4.0 * first + second;
    [a, b, c, cubic, 7.0 * first - 15.0 * value - 2.0 * second, 6.0 * value - 3.0 * first + second]
}
