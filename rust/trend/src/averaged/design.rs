//! A series' cross-products for each rho, stored so that any entry of the hinges' Gram matrix costs O(1).

use super::{KnotPrior, Options};
use crate::joinpoint::{Series, Whitening, find_first_row_after_jump};
use epiknot_numerics::Result;
use epiknot_numerics::linalg::{add_scaled, dot};

/// The constant, x and the jump, which have flat priors.
pub const BASE_COUNT: usize = 3;
const INDEPENDENCE_PROBABILITY: f64 = 0.2;
const POSITIVE_RHO_COUNT: u32 = 9;
/// The number of final rows whose mean weight is that of a future observation.
const RECENT_ROW_COUNT: usize = 5;

/// The sampler's units: x counts mean spacings from the first row, and the weights have a mean of 1.
#[derive(Clone, Copy)]
pub struct Scale {
    pub x_origin: f64,
    pub x_unit: f64,
    pub z_origin: f64,
    pub z_unit: f64,
    /// The last x, in the sampler's units.
    pub span: f64,
    /// In the original units; infinite without a jump.
    pub jump_location: f64,
    /// The last response, in the sampler's units.
    pub last_z: f64,
    pub last_sqrt_weight: f64,
    pub future_sqrt_weight: f64,
}

impl Scale {
    pub fn convert_x(&self, x: f64) -> f64 {
        (x - self.x_origin) / self.x_unit
    }
}

/// The inner products of the whitened column `max(x - position, 0)`.
#[derive(Clone, Copy, Default)]
pub struct Hinge {
    pub position: f64,
    /// The last x at or before `position`.
    previous_x: f64,
    square: f64,
    /// With the whitened indicator of the rows after `position`.
    step_product: f64,
    /// With the autoregressive term that the row at `previous_x` adds to the next row.
    lag_product: f64,
    /// With the orthonormal base columns.
    pub base_products: [f64; BASE_COUNT],
    /// With the residuals of the response from the base columns.
    pub response_product: f64,
}

impl Hinge {
    /// The inner product of two hinges' residuals from the base columns.
    #[inline]
    pub fn multiply(&self, other: &Self) -> f64 {
        let (start, later) =
            if self.position < other.position { (self.position, other) } else { (other.position, self) };
        let [a, b, c] = self.base_products;
        let [d, e, f] = other.base_products;
        later.square + (later.position - start) * later.step_product
            - (later.previous_x - start).max(0.0) * later.lag_product
            - (a * d + b * e + c * f)
    }
}

/// The regression under one value of rho.
pub struct Regression {
    pub rho: f64,
    /// The log prior of `rho`, and the log determinants that do not depend on the knots.
    pub log_weight: f64,
    pub hinges: Vec<Hinge>,
    /// The SSE without knots.
    pub sse: f64,
    /// The response's inner products with the orthonormal base columns.
    pub base_products: [f64; BASE_COUNT],
    /// The QR factor of the base columns by column, with its diagonal inverted; zero for an absent jump.
    triangle: [[f64; BASE_COUNT]; BASE_COUNT],
}

impl Regression {
    fn new(
        x: &[f64],
        z: &[f64],
        after_jump: usize,
        positions: &[f64],
        rho: f64,
        whitening: &Whitening,
    ) -> Self {
        let whiten = |column: &dyn Fn(usize) -> f64| -> Vec<f64> {
            (0..x.len()).map(|row| whitening.apply(row, column)).collect()
        };
        let constant = whiten(&|_| 1.0);
        let mut basis =
            [constant.clone(), whiten(&|row| x[row]), whiten(&|row| f64::from(row >= after_jump))];
        let mut residuals = whiten(&|row| z[row]);
        let mut triangle = [[0.0; BASE_COUNT]; BASE_COUNT];
        let mut base_products = [0.0; BASE_COUNT];
        let mut log_weight = -0.5 * whitening.compute_log_determinant();
        for index in 0..BASE_COUNT - usize::from(after_jump == x.len()) {
            let (earlier, later) = basis.split_at_mut(index);
            let column = &mut later[0];
            for (other, entry) in earlier.iter().zip(&mut triangle[index]) {
                *entry = dot(other, column);
                add_scaled(column, -*entry, other);
            }
            let norm = dot(column, column).sqrt();
            column.iter_mut().for_each(|value| *value /= norm);
            triangle[index][index] = norm.recip();
            log_weight -= norm.ln();
            base_products[index] = dot(column, &residuals);
            add_scaled(&mut residuals, -base_products[index], column);
        }
        let columns = [&basis[0][..], &basis[1], &basis[2], &residuals];
        let hinges = compute_hinges(x, positions, whitening, &constant, columns);
        Self { rho, log_weight, hinges, sse: dot(&residuals, &residuals), base_products, triangle }
    }

    /// Converts coefficients of the orthonormal base columns to the level, slope and jump.
    pub fn solve_base(&self, mut values: [f64; BASE_COUNT]) -> [f64; BASE_COUNT] {
        for index in (0..BASE_COUNT).rev() {
            values[index] *= self.triangle[index][index];
            for earlier in 0..index {
                values[earlier] -= self.triangle[index][earlier] * values[index];
            }
        }
        values
    }
}

/// Accumulates from the last row: the hinge at `x[row] - distance` is that at `x[row]` plus `distance` times a step.
fn compute_hinges(
    x: &[f64],
    positions: &[f64],
    whitening: &Whitening,
    constant: &[f64],
    columns: [&[f64]; BASE_COUNT + 1],
) -> Vec<Hinge> {
    let mut hinges = vec![Hinge::default(); positions.len()];
    let mut pending = hinges.iter_mut().zip(positions).rev().peekable();
    // Sums over the rows after `row`, of products of the hinge at `x[row]`, the constant and `columns`.
    let (mut hinge_square, mut hinge_constant, mut constant_square) = (0.0, 0.0, 0.0);
    let mut hinge_products = [0.0; BASE_COUNT + 1];
    let mut constant_products = [0.0; BASE_COUNT + 1];
    for row in (1..x.len()).rev() {
        let diagonal = whitening.apply(row, |other| f64::from(other == row));
        let step_square = diagonal * diagonal + constant_square;
        let compute_square =
            |distance: f64| hinge_square + distance * (2.0 * hinge_constant + distance * step_square);
        let compute_products = |distance: f64| -> [f64; BASE_COUNT + 1] {
            std::array::from_fn(|index| {
                hinge_products[index] + distance * (diagonal * columns[index][row] + constant_products[index])
            })
        };
        while let Some((hinge, &position)) = pending.next_if(|(_, position)| **position >= x[row - 1]) {
            let distance = x[row] - position;
            let [base_products @ .., response_product] = compute_products(distance);
            *hinge = Hinge {
                position,
                previous_x: x[row - 1],
                square: compute_square(distance),
                step_product: hinge_constant + distance * step_square,
                lag_product: (diagonal - constant[row]) * diagonal * distance,
                base_products,
                response_product,
            };
        }
        let spacing = x[row] - x[row - 1];
        (hinge_square, hinge_products) = (compute_square(spacing), compute_products(spacing));
        hinge_constant += spacing * (constant_square + diagonal * constant[row]);
        constant_square += constant[row] * constant[row];
        for (product, column) in constant_products.iter_mut().zip(columns) {
            *product += column[row] * constant[row];
        }
    }
    hinges
}

pub struct Design {
    pub scale: Scale,
    /// In increasing order of rho.
    pub regressions: Vec<Regression>,
    /// The indices of the hinges at the selected model's knots.
    pub selected_nodes: Vec<usize>,
    /// The number of rows, minus that of the coefficients with flat priors.
    pub df: usize,
}

impl Design {
    pub fn new(series: Series, knots: &[f64], options: &Options) -> Result<Self> {
        let row_count = series.x.len();
        let after_jump = find_first_row_after_jump(series.x, &options.layout)?;
        let typical_sqrt_weight = (dot(series.sqrt_weight, series.sqrt_weight) / row_count as f64).sqrt();
        let sqrt_weight: Vec<f64> =
            series.sqrt_weight.iter().map(|value| value / typical_sqrt_weight).collect();
        let z_unit = if options.has_dispersion_floor {
            typical_sqrt_weight.recip()
        } else {
            series.z.iter().map(|z| (z - series.z[0]).abs()).fold(f64::MIN_POSITIVE, f64::max)
        };
        let z: Vec<f64> = series.z.iter().map(|z| (z - series.z[0]) / z_unit).collect();
        let recent = &sqrt_weight[row_count.saturating_sub(RECENT_ROW_COUNT)..];
        let span = (row_count - 1) as f64;
        let scale = Scale {
            x_origin: series.x[0],
            x_unit: (series.x[row_count - 1] - series.x[0]) / span,
            z_origin: series.z[0],
            z_unit,
            span,
            jump_location: options.layout.jump.unwrap_or(f64::INFINITY),
            last_z: z[row_count - 1],
            last_sqrt_weight: sqrt_weight[row_count - 1],
            future_sqrt_weight: (dot(recent, recent) / recent.len() as f64).sqrt(),
        };
        let x: Vec<f64> = series.x.iter().map(|&x| scale.convert_x(x)).collect();
        let knots: Vec<f64> = knots.iter().map(|&knot| scale.convert_x(knot)).collect();
        let is_fixed = matches!(options.knot_prior, KnotPrior::FixedLocations);
        let positions = if is_fixed { knots.clone() } else { build_grid(&x, options.layout.grid_points + 1) };
        let find_node = |knot: &f64| positions.array_windows().filter(|[a, b]| a + b < 2.0 * knot).count();
        let mut selected_nodes: Vec<usize> = knots.iter().map(find_node).collect();
        selected_nodes.dedup();
        let regressions = list_rho_prior(options.rho).into_iter().map(|(rho, probability)| {
            let whitening = Whitening::new(&sqrt_weight, rho, options.layout.correlation);
            let mut regression = Regression::new(&x, &z, after_jump, &positions, rho, &whitening);
            regression.log_weight += probability.ln();
            regression.sse += series.missing_sse / (typical_sqrt_weight * z_unit).powi(2);
            regression
        });
        let flat_count = 2 + usize::from(after_jump < row_count) + if is_fixed { knots.len() } else { 0 };
        Ok(Self {
            scale,
            regressions: regressions.collect(),
            selected_nodes,
            df: row_count.saturating_sub(flat_count),
        })
    }
}

/// The candidate knots, from the second x to the last but one, with `stride` of them for each row.
fn build_grid(x: &[f64], stride: usize) -> Vec<f64> {
    let interpolate = |node: usize| {
        let row = node / stride;
        x[row] + (x[row + 1] - x[row]) * (node % stride) as f64 / stride as f64
    };
    (stride..=(x.len() - 2) * stride).map(interpolate).collect()
}

/// Each value of rho with its prior probability.
fn list_rho_prior(fixed_rho: Option<f64>) -> Vec<(f64, f64)> {
    if let Some(rho) = fixed_rho {
        return vec![(rho, 1.0)];
    }
    let probability = (1.0 - INDEPENDENCE_PROBABILITY) / f64::from(POSITIVE_RHO_COUNT);
    let positive = (1..=POSITIVE_RHO_COUNT).map(|step| (f64::from(step) / 10.0, probability));
    std::iter::once((0.0, INDEPENDENCE_PROBABILITY)).chain(positive).collect()
}
