//! Small vectors and matrices, batched over the eight SIMD lanes.
//!
//! Everything is inlined, so that it is compiled with the target features of the caller's `simd::vectorised`.
#![allow(clippy::needless_range_loop)]

use epiknot_numerics::simd::Lanes;

pub const ZERO: Lanes = Lanes::ZERO;
pub const ONE: Lanes = Lanes::ONE;

pub type Vector<const Q: usize> = [Lanes; Q];
pub type Matrix<const Q: usize> = [[Lanes; Q]; Q];

#[inline(always)]
pub fn identity<const Q: usize>() -> Matrix<Q> {
    let mut out = [[ZERO; Q]; Q];
    for i in 0..Q {
        out[i][i] = ONE;
    }
    out
}

#[inline(always)]
pub fn dot<const Q: usize>(left: &Vector<Q>, right: &Vector<Q>) -> Lanes {
    let mut sum = left[0] * right[0];
    for i in 1..Q {
        sum = left[i].mul_add(right[i], sum);
    }
    sum
}

/// `sum += factor * vector`.
#[inline(always)]
pub fn add_scaled<const Q: usize>(sum: &mut Vector<Q>, factor: Lanes, vector: &Vector<Q>) {
    for i in 0..Q {
        sum[i] = factor.mul_add(vector[i], sum[i]);
    }
}

/// `sum += left * right'`.
#[inline(always)]
pub fn add_outer<const Q: usize>(sum: &mut Matrix<Q>, left: &Vector<Q>, right: &Vector<Q>) {
    for i in 0..Q {
        add_scaled(&mut sum[i], left[i], right);
    }
}

#[inline(always)]
pub fn scale_vector<const Q: usize>(factor: Lanes, vector: &Vector<Q>) -> Vector<Q> {
    let mut out = *vector;
    for i in 0..Q {
        out[i] = out[i] * factor;
    }
    out
}

/// `matrix * vector`.
#[inline(always)]
pub fn multiply_vector<const Q: usize>(matrix: &Matrix<Q>, vector: &Vector<Q>) -> Vector<Q> {
    let mut out = [ZERO; Q];
    for i in 0..Q {
        out[i] = dot(&matrix[i], vector);
    }
    out
}

/// `matrix' * vector`.
#[inline(always)]
pub fn multiply_transposed_vector<const Q: usize>(matrix: &Matrix<Q>, vector: &Vector<Q>) -> Vector<Q> {
    let mut out = scale_vector(vector[0], &matrix[0]);
    for i in 1..Q {
        add_scaled(&mut out, vector[i], &matrix[i]);
    }
    out
}

#[inline(always)]
pub fn multiply_matrices<const Q: usize>(left: &Matrix<Q>, right: &Matrix<Q>) -> Matrix<Q> {
    let mut out = [[ZERO; Q]; Q];
    for i in 0..Q {
        out[i] = multiply_transposed_vector(right, &left[i]);
    }
    out
}

#[inline(always)]
pub fn transpose<const Q: usize>(matrix: &Matrix<Q>) -> Matrix<Q> {
    let mut out = *matrix;
    for i in 0..Q {
        for j in 0..Q {
            out[i][j] = matrix[j][i];
        }
    }
    out
}

/// The upper triangular `W` with `W W'` the inverse of `precision`.
#[inline(always)]
pub fn compute_inverse_cholesky<const Q: usize>(precision: &Matrix<Q>) -> Matrix<Q> {
    let (mut lower, mut factor) = ([[ZERO; Q]; Q], [[ZERO; Q]; Q]);
    for i in 0..Q {
        for j in 0..i + 1 {
            let mut remainder = precision[i][j];
            for k in 0..j {
                remainder -= lower[i][k] * lower[j][k];
            }
            if j < i {
                lower[i][j] = remainder * factor[j][j];
            } else {
                factor[i][i] = ONE / remainder.sqrt();
            }
        }
        for j in 0..i {
            let mut sum = ZERO;
            for k in j..i {
                sum -= lower[i][k] * factor[j][k];
            }
            factor[j][i] = sum * factor[i][i];
        }
    }
    factor
}

/// The normal distribution of `mean + root * z`, with `z` standard.
#[derive(Clone, Copy)]
pub struct Normal<const Q: usize> {
    pub mean: Vector<Q>,
    pub factor: Matrix<Q>,
}

impl<const Q: usize> Normal<Q> {
    #[inline(always)]
    pub fn standard() -> Self {
        Self { mean: [ZERO; Q], factor: identity() }
    }

    #[inline(always)]
    pub fn transform_point(&self, z: &Vector<Q>) -> Vector<Q> {
        let mut point = multiply_vector(&self.factor, z);
        add_scaled(&mut point, ONE, &self.mean);
        point
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inverse_cholesky_factor_inverts_precision() {
        let precision =
            [[4.0, 1.0, -2.0], [1.0, 3.0, 0.5], [-2.0, 0.5, 6.0]].map(|row| row.map(Lanes::splat));
        let factor = compute_inverse_cholesky(&precision);
        let unit = multiply_matrices(&multiply_matrices(&factor, &transpose(&factor)), &precision);
        for (actual, expected) in unit.as_flattened().iter().zip(identity::<3>().as_flattened()) {
            assert!((*actual - *expected).sum().abs() < 1e-13);
        }
    }
}
