//! Operations on slices. They are inlined, so they use the instruction set of the caller.

/// The inner product over the length of `first`. Eight partial sums fix the rounding on every CPU.
#[inline(always)]
pub fn dot(first: &[f64], second: &[f64]) -> f64 {
    let (first_chunks, first_tail) = first.as_chunks::<8>();
    let (second_chunks, second_tail) = second[..first.len()].as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in first_chunks.iter().zip(second_chunks) {
        for lane in 0..8 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    let [a, b, c, d, e, f, g, h] = sums;
    let total = ((a + e) + (c + g)) + ((b + f) + (d + h));
    total + first_tail.iter().zip(second_tail).map(|(a, b)| a * b).sum::<f64>()
}

/// Adds `factor * values` to `target`, over the shorter length.
#[inline(always)]
pub fn add_scaled(target: &mut [f64], factor: f64, values: &[f64]) {
    for (sum, value) in target.iter_mut().zip(values) {
        *sum += factor * value;
    }
}
