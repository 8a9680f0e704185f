//! The normal linear mixed model of the marker, from each person's sums of squares and products.

use std::f64::consts::TAU;

use super::batched::{
    Matrix, Normal, ONE, Vector, ZERO, add_outer, add_scaled, compute_inverse_cholesky, dot,
    multiply_matrices, multiply_transposed_vector, multiply_vector, scale_vector, transpose,
};
use epiknot_numerics::simd::{Lanes, WIDTH};
use epiknot_numerics::{Control, Result};

/// The visits, by rows. Responses are residuals from `reference_coefficients`, which avoids cancellation in the sums.
pub struct MarkerVisits<'a> {
    pub person: &'a [i64],
    pub fixed: &'a [f64],
    pub random: &'a [f64],
    pub residuals: &'a [f64],
    pub reference_coefficients: &'a [f64],
    /// A square matrix `R`, by rows, with `R'R = X'X`.
    pub gram_factor: &'a [f64],
}

pub struct Marker {
    pub effect_count: usize,
    reference_coefficients: Vec<f64>,
    gram_factor: Vec<f64>,
    fixed_by_residual: Vec<f64>,
    squares: f64,
    visit_count: f64,
    /// For each block, vectors over the random effects: `Z'Z`, then `Z'r`, then `Z'x` for each column.
    sums: Vec<Lanes>,
}

/// The marker's parameters, in the form that the blocks use.
pub struct MarkerParameters<const Q: usize> {
    shift: Vec<f64>,
    precision: f64,
    pub factor: Matrix<Q>,
}

/// The distribution of `u` conditional on a block's visits and on the log-linear term of its events.
pub struct ConditionalNormal<const Q: usize> {
    pub normal: Normal<Q>,
    /// The log of the normalising constant, without [`Marker::compute_fixed_term`].
    pub log_scale: Lanes,
    residual: Vector<Q>,
    information: Matrix<Q>,
}

impl Marker {
    pub fn new(
        visits: &MarkerVisits,
        person_count: usize,
        effect_count: usize,
        control: &Control,
    ) -> Result<Self> {
        let column_count = visits.reference_coefficients.len();
        let stride = (effect_count + 1 + column_count) * effect_count;
        let mut sums = vec![ZERO; person_count.div_ceil(WIDTH) * stride];
        let mut fixed_by_residual = vec![0.0; column_count];
        for (row, (&person, residual)) in visits.person.iter().zip(visits.residuals).enumerate() {
            control.check()?;
            let fixed = &visits.fixed[row * column_count..][..column_count];
            let random = &visits.random[row * effect_count..][..effect_count];
            let block_sums = &mut sums[person as usize / WIDTH * stride..][..stride];
            for (vector, value) in
                block_sums.chunks_mut(effect_count).zip(random.iter().chain([residual]).chain(fixed))
            {
                for (sum, z) in vector.iter_mut().zip(random) {
                    sum.0[person as usize % WIDTH] += value * z;
                }
            }
            fixed_by_residual.iter_mut().zip(fixed).for_each(|(sum, x)| *sum += x * residual);
        }
        Ok(Self {
            effect_count,
            reference_coefficients: visits.reference_coefficients.to_vec(),
            gram_factor: visits.gram_factor.to_vec(),
            fixed_by_residual,
            squares: visits.residuals.iter().map(|residual| residual * residual).sum(),
            visit_count: visits.residuals.len() as f64,
            sums,
        })
    }

    pub fn get_column_count(&self) -> usize {
        self.reference_coefficients.len()
    }

    /// Parameters start with the coefficients, and end with log sigma and the factor's rows.
    pub fn get_sigma_index(&self, parameters: usize) -> usize {
        parameters - 1 - self.effect_count * (self.effect_count + 1) / 2
    }

    pub fn unpack_parameters<const Q: usize>(&self, parameters: &[f64]) -> MarkerParameters<Q> {
        let variances = &parameters[self.get_sigma_index(parameters.len())..];
        let mut factor = [[ZERO; Q]; Q];
        for ((i, j), &value) in iterate_lower_triangle(Q).zip(&variances[1..]) {
            factor[i][j] = Lanes::splat(value);
        }
        let shift = parameters
            .iter()
            .zip(&self.reference_coefficients)
            .map(|(value, reference_coefficients)| value - reference_coefficients)
            .collect();
        MarkerParameters { shift, precision: (-2.0 * variances[0]).exp(), factor }
    }

    /// The log density of all visits with no random effects; its gradient is added to `gradient`.
    pub fn compute_fixed_term(&self, parameters: &[f64], gradient: &mut [f64]) -> f64 {
        let sigma_index = self.get_sigma_index(parameters.len());
        let precision = (-2.0 * parameters[sigma_index]).exp();
        let shift: Vec<f64> = parameters
            .iter()
            .zip(&self.reference_coefficients)
            .map(|(value, reference)| value - reference)
            .collect();
        let mut squares = self.squares;
        for (index, row) in self.gram_factor.chunks(shift.len().max(1)).enumerate() {
            let projected: f64 = row.iter().zip(&shift).map(|(factor, shift)| factor * shift).sum();
            squares += projected * projected - 2.0 * shift[index] * self.fixed_by_residual[index];
            gradient[index] += precision * self.fixed_by_residual[index];
            gradient
                .iter_mut()
                .zip(row)
                .for_each(|(derivative, factor)| *derivative -= precision * projected * factor);
        }
        gradient[sigma_index] += precision * squares - self.visit_count;
        -0.5 * (precision * squares + self.visit_count * (TAU / precision).ln())
    }

    #[inline(always)]
    fn get_block_sums<const Q: usize>(&self, block: usize) -> &[Vector<Q>] {
        let stride = Q + 1 + self.get_column_count();
        &self.sums.as_chunks().0[block * stride..][..stride]
    }

    /// The standard normal prior of `u`, times the visits' density, times `exp(tilt . u)`.
    #[inline(always)]
    pub fn condition_on_visits<const Q: usize>(
        &self,
        block: usize,
        point: &MarkerParameters<Q>,
        tilt: &Vector<Q>,
    ) -> ConditionalNormal<Q> {
        let sums = self.get_block_sums::<Q>(block);
        let precision = Lanes::splat(point.precision);
        let mut residual = sums[Q];
        for (column, &shift) in sums[Q + 1..].iter().zip(&point.shift) {
            add_scaled(&mut residual, Lanes::splat(-shift), column);
        }
        let residual = scale_vector(precision, &residual);
        let mut information = [[ZERO; Q]; Q];
        for (row, sum) in information.iter_mut().zip(sums) {
            *row = scale_vector(precision, &multiply_transposed_vector(&point.factor, sum));
        }
        let mut inverse = multiply_matrices(&transpose(&point.factor), &information);
        for (i, row) in inverse.iter_mut().enumerate() {
            row[i] += ONE;
        }
        let factor = compute_inverse_cholesky(&inverse);
        let mut linear_term = multiply_transposed_vector(&point.factor, &residual);
        add_scaled(&mut linear_term, ONE, tilt);
        let whitened = multiply_transposed_vector(&factor, &linear_term);
        let mut determinant = ONE;
        for (i, row) in factor.iter().enumerate() {
            determinant = determinant * row[i];
        }
        let log_scale = dot(&whitened, &whitened) * 0.5 + determinant.ln();
        ConditionalNormal {
            normal: Normal { mean: multiply_vector(&factor, &whitened), factor },
            log_scale,
            residual,
            information,
        }
    }

    /// Fisher's identity: the gradient is the mean of the complete-data gradient, given `u`'s moments.
    #[inline(always)]
    pub fn add_gradient<const Q: usize>(
        &self,
        block: usize,
        point: &MarkerParameters<Q>,
        conditional: &ConditionalNormal<Q>,
        (mean, square): (&Vector<Q>, &Matrix<Q>),
        (coefficient_gradient, sigma_gradient, factor_gradient): (&mut [Lanes], &mut Lanes, &mut Matrix<Q>),
    ) {
        let effects = multiply_vector(&point.factor, mean);
        for (derivative, column) in
            coefficient_gradient.iter_mut().zip(&self.get_block_sums::<Q>(block)[Q + 1..])
        {
            *derivative -= dot(column, &effects) * point.precision;
        }
        add_outer(factor_gradient, &conditional.residual, mean);
        *sigma_gradient -= dot(&conditional.residual, &effects) * 2.0;
        let second_moment = multiply_matrices(&conditional.information, square);
        for i in 0..Q {
            add_scaled(&mut factor_gradient[i], -ONE, &second_moment[i]);
            *sigma_gradient += dot(&point.factor[i], &second_moment[i]);
        }
    }
}

/// The cells of a lower triangle, row by row.
pub fn iterate_lower_triangle(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).flat_map(|i| (0..=i).map(move |j| (i, j)))
}
