//! Dense linear algebra on slices and `ndarray` views.

mod cholesky;
mod product;
mod vector;

pub use cholesky::Cholesky;
pub use product::{add_product, multiply, subtract_upper_product};
pub use vector::{add_scaled, dot};
