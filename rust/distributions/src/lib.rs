//! Response distributions and copulas, evaluated with their derivatives on blocks of rows, and the
//! quantile functions behind truncated draws.

pub mod copulas;
pub mod families;
mod hyperbolic;
pub mod quantiles;
mod quintic;
