//! Samplers that impute one column from a regression: categorical models, and GAMLSS families with bounds.

mod categorical;
mod design;
mod links;
mod newton;
mod parametric;
#[cfg(test)]
mod tests;
mod truncated;

use categorical::{Categorical, Link};
use epiknot_distributions::families::Family;
use epiknot_numerics::random::{Stream, create_stream};
use epiknot_numerics::{Control, Error, Result};
use parametric::Parametric;
use rand::RngExt;

pub struct Design<'a> {
    /// The finite predictors of all rows, without an intercept, on any scale. They may be constant or collinear.
    pub columns: &'a [&'a [f64]],
    /// The rows whose response is observed.
    pub fit_rows: &'a [u32],
    pub missing_rows: &'a [u32],
}

/// Each slice covers all rows.
pub struct Response<'a> {
    /// Read in `Design::fit_rows`.
    pub values: &'a [f64],
    /// Inclusive bounds, read in `Design::missing_rows` by a GAMLSS family. NaN is no bound.
    pub lower: Option<&'a [f64]>,
    pub upper: Option<&'a [f64]>,
}

/// A model of one column in one chain. It starts each fit from its last coefficients.
pub trait Sampler: Send {
    /// Draws the coefficients, then writes a value for each missing row to `out`.
    ///
    /// `offsets` is empty, or has a shift on the link scale for each missing row. Each value is the quantile at
    /// one uniform number, so calls with equal streams have common random numbers.
    fn draw(
        &mut self,
        design: &Design,
        response: &Response,
        offsets: &[f64],
        stream: &mut Stream,
        out: &mut [f64],
        control: &Control,
    ) -> Result<()>;
}

/// `method` is "logistic", "multinomial", "ordinal" or a family's name. A numeric column has `level_count` 0,
/// and its "logistic" is the logistic distribution.
pub fn create_sampler(method: &str, level_count: usize) -> Result<Box<dyn Sampler>> {
    Ok(match (method, level_count, Family::from_name(method)) {
        ("logistic" | "multinomial", 1.., _) => Box::new(Categorical::new(Link::Multinomial, level_count)),
        ("ordinal", 1.., _) => Box::new(Categorical::new(Link::Ordinal, level_count)),
        (_, _, Some(family)) => Box::new(Parametric::new(family)),
        _ => return Err(Error::Data(format!("There is no method {method:?} for {level_count} levels."))),
    })
}

/// Returns independent streams, so that the consumption of one does not shift the others.
fn split_stream<const N: usize>(stream: &mut Stream) -> [Stream; N] {
    let seed = stream.random();
    std::array::from_fn(|index| create_stream(seed, &[index as u64]))
}
