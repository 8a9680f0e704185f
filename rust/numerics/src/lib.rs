//! Numerics that every model shares. Nothing here knows of Python.

#[macro_use]
mod unroll;

pub mod autodiff;
pub mod control;
pub mod error;
pub mod linalg;
pub mod random;
pub mod simd;
pub mod special;

pub use control::Control;
pub use error::{Error, Result};
