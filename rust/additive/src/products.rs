//! The blocks of the gradient and the information matrix, and the cheapest route to accumulate each.

use epiknot_numerics::autodiff::row_block;
use epiknot_numerics::{Control, Result};

use crate::row_groups::GroupingPlan;
use crate::terms::{IndexedTerm, Predictor};

const MAX_GROUP_SUM_SIZE: usize = 1 << 14;

/// How a product's weights are summed.
#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    /// Into the cells of a table.
    Table(usize),
    /// Times the rows of a term with few ties, into the cells of a group that holds the other term.
    Group {
        group: usize,
        untied: usize,
    },
    Rows,
}

/// One term's gradient, or its weighted cross product with another.
pub struct Product {
    pub left: usize,
    pub right: Option<usize>,
    pub lane: usize,
    pub rows: usize,
    pub route: Route,
}

impl Product {
    pub fn list_all(
        predictors: &[Predictor],
        terms: &[IndexedTerm],
        plan: &mut GroupingPlan,
        control: &Control,
    ) -> Result<Vec<Self>> {
        let mut products = Vec::new();
        for (left, a) in terms.iter().enumerate() {
            let rows = predictors[a.predictor].rows;
            for (right, b) in terms[..=left].iter().enumerate() {
                control.check()?;
                let through_group = |tied: &IndexedTerm, untied: usize| {
                    let group =
                        plan.find_group(tied.key).filter(|_| plan.find_group(terms[untied].key).is_none())?;
                    let size = plan.groups[group].first_row.len() * terms[untied].table.columns;
                    (size <= MAX_GROUP_SUM_SIZE).then_some(Route::Group { group, untied })
                };
                let fallback = through_group(a, right).or(through_group(b, left)).unwrap_or(Route::Rows);
                let table = plan.find_table(a.key, b.key, a.table.is_sparse() && b.table.is_sparse());
                products.push(Self {
                    left,
                    right: Some(right),
                    lane: row_block::hessian_lane(predictors.len(), a.predictor, b.predictor),
                    rows: rows.min(predictors[b.predictor].rows),
                    route: table.map_or(fallback, Route::Table),
                });
            }
            let route = plan.find_table(a.key, 0, false).map_or(Route::Rows, Route::Table);
            products.push(Self {
                left,
                right: None,
                lane: row_block::gradient_lane(a.predictor),
                rows,
                route,
            });
        }
        Ok(products)
    }

    pub fn is_sparse(&self, terms: &[IndexedTerm]) -> bool {
        self.right.is_some_and(|right| terms[right].table.is_sparse() && terms[self.left].table.is_sparse())
    }

    /// For a sparse product: each cell with its two coefficients and the product of their values.
    pub fn for_each_cell(
        &self,
        terms: &[IndexedTerm],
        plan: &GroupingPlan,
        mut visit: impl FnMut(usize, usize, usize, f64),
    ) {
        let (Some(right), Route::Table(table)) = (self.right, self.route) else { return };
        let (a, b, cells) = (&terms[self.left], &terms[right], &plan.tables[table]);
        let codes = cells
            .get_codes(a.key)
            .iter()
            .zip(cells.get_codes(b.key))
            .take(cells.count_cells_within(self.rows));
        for (cell, (&first, &second)) in codes.enumerate() {
            let ((i, x), (j, y)) = (a.table.get_row(first), b.table.get_row(second));
            visit(cell, a.coefficients.start + i, b.coefficients.start + j, x[0] * y[0]);
        }
    }
}
