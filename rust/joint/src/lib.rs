//! Joint models of a marker and events, with the random effects integrated out.
//!
//! A person's random effects are `b = L u`, with `u` standard normal. The [`marker`] model gives the normal
//! distribution of `u` conditional on the visits; the [`hazard`] is log-linear in `u` at each time node; and
//! [`integral`] averages the survival function over that distribution. The marker and hazard modules do not
//! share data, so another marker needs only a longer `u` and its conditional normal distribution.

/// Calls a function whose first generic argument is the number of random effects.
macro_rules! with_effects {
    ($count:expr, $owner:ident.$method:ident($($argument:expr),*)) => {
        match $count {
            1 => $owner.$method::<1>($($argument),*),
            2 => $owner.$method::<2>($($argument),*),
            3 => $owner.$method::<3>($($argument),*),
            4 => $owner.$method::<4>($($argument),*),
            _ => $owner.$method::<5>($($argument),*),
        }
    };
}

mod batched;
pub mod bfgs;
pub mod hazard;
pub mod hmc;
pub mod integral;
pub mod likelihood;
pub mod log_density;
pub mod marker;
pub mod posterior;
pub mod predict;

pub const MAX_EFFECTS: usize = 5;
