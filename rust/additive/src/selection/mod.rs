//! The copula selection model: whether an outcome is observed, and its value, tied by a copula.
//!
//! U is the latent selection variable on the unit scale, and a row is missing when U <= u. V is the
//! outcome's distribution function. Both are carried as log odds, a and b, which lose nothing at either
//! end, and s is the predictor of the copula's parameter.

pub mod conditional_quantile;
pub mod likelihood;
pub mod search;
mod subsample;
