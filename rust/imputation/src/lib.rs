//! Multiple imputation by chained equations. Nothing here knows of Python.

pub mod chain;
mod design;
mod donors;
pub mod expression;
mod frame;
pub mod glm;
mod gram;
mod groups;
mod linear;
mod method;
pub mod model;
mod numeric;
mod plan;
mod scale;
mod support;
