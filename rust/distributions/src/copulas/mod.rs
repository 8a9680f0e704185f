//! Bivariate copulas, in the conventions of R's GJRM.

mod closed_form;
mod elliptical;
mod form;
mod rotation;
mod student;
mod table;

pub use elliptical::normal_quantile;
pub use form::{Jets, Points, Proposal, Slopes};
pub use rotation::Copula;
pub use table::{FORMS, FormDefinition};
