//! The trust region of the log smoothing parameters.

use super::types::Settings;
use crate::model::Model;

/// Before this many iterations, oscillation of the smoothing parameters is taken to be transient.
pub const TRANSIENT_ITERATIONS: usize = 8;

/// The maximum change of each log smoothing parameter in an iteration. The radius shrinks when a parameter
/// oscillates, which happens because the expansion that selects it also depends on it.
pub struct TrustRegion {
    pub radii: Vec<f64>,
    last_change: Vec<f64>,
}

impl TrustRegion {
    pub fn new(model: &Model, settings: &Settings) -> Self {
        let is_free = |penalty| settings.select_smoothing && !settings.fixed_penalties.contains(&penalty);
        let radii: Vec<_> =
            (0..model.penalties.len()).map(|penalty| if is_free(penalty) { 12.0 } else { 0.0 }).collect();
        Self { last_change: vec![0.0; radii.len()], radii }
    }

    pub fn update_radii(&mut self, before: &[f64], after: &[f64], iteration: usize) {
        for (j, (radius, last)) in self.radii.iter_mut().zip(&mut self.last_change).enumerate() {
            let change = after[j] - before[j];
            if iteration >= TRANSIENT_ITERATIONS && change * *last < 0.0 && change.abs() > 0.5 * last.abs() {
                *radius = 0.5 * change.abs();
            } else if change * *last > 0.0 && change.abs() > 0.99 * *radius {
                *radius = (1.3 * *radius).min(12.0);
            }
            *last = if change == 0.0 { *last } else { change };
        }
    }
}
