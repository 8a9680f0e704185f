//! Least squares on a model's design: the collinearity check and starting coefficients.

use std::ops::Range;

use epiknot_numerics::autodiff::{BLOCK, Lane, row_block};
use epiknot_numerics::{Control, Result};

use crate::arrowhead::Arrowhead;
use crate::assemble::compute_selected_derivatives;
use crate::likelihood::Likelihood;
use crate::model::Model;
use crate::products::Product;

const COLLINEARITY_TOLERANCE: f64 = 1e-11;

/// The derivatives at zero of half the squared distance to a target, by predictor and row.
struct SquaredError<'a, Target>(&'a Target);

impl<Target: Fn(usize, usize) -> f64 + Sync> Likelihood for SquaredError<'_, Target> {
    fn evaluate(&self, rows: Range<usize>, eta: &[Lane], out: &mut [Lane]) {
        for predictor in 0..eta.len() {
            out[row_block::hessian_lane(eta.len(), predictor, predictor)] = [-1.0; BLOCK];
            for (row, slope) in rows.clone().zip(&mut out[row_block::gradient_lane(predictor)]) {
                *slope = self.0(predictor, row);
            }
        }
    }
}

impl Model {
    /// X'X for each predictor, with a moderate penalty.
    fn get_gram(&self, control: &Control) -> Result<&Arrowhead> {
        if let Some(gram) = self.gram.get() {
            return Ok(gram);
        }
        let within = |product: &Product| {
            product
                .right
                .is_some_and(|right| self.terms[right].predictor == self.terms[product.left].predictor)
        };
        let gram = compute_selected_derivatives(self, &SquaredError(&|_, _| 0.0), None, within, control)?
            .information;
        let log_smoothing = self.compute_balanced_smoothing(&gram);
        Ok(self.gram.get_or_init(|| self.add_penalties(gram, &log_smoothing)))
    }

    /// Smoothing parameters that weigh each penalty about as heavily as the data.
    pub(crate) fn compute_balanced_smoothing(&self, information: &Arrowhead) -> Vec<f64> {
        let balance = self.penalties.iter().map(|penalty| {
            let diagonal = penalty.entries.iter().filter(|(i, j, _)| i == j);
            let (data, prior) = diagonal.fold((0.0, 0.0), |sums, &(i, _, value)| {
                (sums.0 + information.get(i, i).abs(), sums.1 + value)
            });
            if data > 0.0 { f64::ln(data / prior) } else { 0.0 }
        });
        balance.collect()
    }

    /// Coefficients whose columns are collinear, the one that completes the set first. Usually none.
    pub fn find_collinear(&self, control: &Control) -> Result<Vec<usize>> {
        let gram = self.get_gram(control)?;
        let factorise_with_ridge = |ridge: f64| {
            let mut matrix = gram.clone();
            for i in 0..self.coefficient_count() {
                matrix.add(i, i, if gram.get(i, i) > 0.0 { ridge * gram.get(i, i) } else { ridge });
            }
            matrix.factorise(control)
        };
        let Err(last) = factorise_with_ridge(-COLLINEARITY_TOLERANCE)? else { return Ok(Vec::new()) };
        let Ok(factor) = factorise_with_ridge(1e3 * COLLINEARITY_TOLERANCE)? else { return Ok(vec![last]) };
        let null_vector = factor.solve(
            &(0..self.coefficient_count()).map(|i| f64::from(i == last)).collect::<Vec<_>>(),
            control,
        )?;
        let size = |i: usize| null_vector[i].abs() * gram.get(i, i).sqrt();
        let others = (0..null_vector.len()).filter(|&i| i != last && size(i) > 1e-3 * size(last));
        Ok(std::iter::once(last).chain(others).collect())
    }

    /// Coefficients that bring each predictor, less its offset, near `target(predictor, row)`.
    pub fn solve_least_squares(
        &self,
        target: &(impl Fn(usize, usize) -> f64 + Sync),
        control: &Control,
    ) -> Result<Vec<f64>> {
        let within = |predictor: usize, row| {
            if row < self.predictors[predictor].rows { target(predictor, row) } else { 0.0 }
        };
        let Ok(factor) = self.get_gram(control)?.clone().factorise(control)? else {
            return Ok(vec![0.0; self.coefficient_count()]);
        };
        let slopes = compute_selected_derivatives(
            self,
            &SquaredError(&within),
            None,
            |product| product.right.is_none(),
            control,
        )?;
        factor.solve(&slopes.gradient, control)
    }

    /// Coefficients that make each predictor, less its offset, as nearly 1 as they can.
    pub fn solve_for_ones(&self, control: &Control) -> Result<Vec<f64>> {
        let mut ones = vec![0.0; self.coefficient_count()];
        for predictor in 0..self.predictors.len() {
            match self.terms.iter().find(|term| term.predictor == predictor) {
                Some(term) if term.table.columns == 1 && term.table.values == [1.0] => {
                    ones[term.coefficients.start] = 1.0
                }
                Some(_) => return self.solve_least_squares(&|_, _| 1.0, control),
                None => {}
            }
        }
        Ok(ones)
    }
}
