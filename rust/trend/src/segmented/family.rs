//! The response distributions of segmented regression.

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Normal,
    Poisson,
    QuasiPoisson,
    NegativeBinomial,
    Binomial,
}
