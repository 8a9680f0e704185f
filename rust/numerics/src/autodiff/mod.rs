//! Forward-mode automatic differentiation to second order, and its storage in blocks of rows.

mod dual;
pub mod row_block;

pub use dual::{Dual, Dual1, Dual2, Dual3, Dual4, Dual5, Real, packed_index};
pub use row_block::{BLOCK, Lane};
