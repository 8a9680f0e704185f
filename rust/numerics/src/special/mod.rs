//! Special functions and links, written once for floats and dual numbers.
//!
//! All but the incomplete gamma and beta functions are free of loops and calls, so a row loop inside
//! [`crate::simd::vectorised`] that uses them is compiled to vector instructions.

pub mod gamma;
pub mod incomplete;
pub mod log_cdf;

pub use log_cdf::{Link, Tails};
