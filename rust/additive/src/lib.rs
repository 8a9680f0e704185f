//! Additive models: one penalised Newton engine, and the likelihoods that it serves.

pub mod arrowhead;
mod assemble;
pub mod basis_table;
pub mod censored;
mod cross_product;
pub mod engine;
pub mod gamlss;
mod least_squares;
mod likelihood;
mod model;
pub mod posterior;
mod products;
pub mod row_covariance;
mod row_groups;
pub mod selection;
mod skyline;
mod smoothing;
mod terms;
mod variational;

pub use engine::{Fit, Settings, Start};
pub use likelihood::Likelihood;
pub use model::Model;
pub use terms::{Penalty, Predictor, Table, Term};
