//! Tails and quantiles of the base distributions, of which every continuous family is a transform.
//!
//! A quantile z is a function of s, the log odds of its probability. On that scale every base distribution
//! is smooth, so a good initial value needs one step and an interpolation table needs few nodes.

mod base;
mod batched;
mod density;
mod inversion;

pub use base::{Base, Evaluation, Shape};
pub use batched::{compute_quantiles, compute_tails};
pub use inversion::{QuantileTable, compute_quantile};
