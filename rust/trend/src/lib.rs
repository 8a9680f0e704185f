//! Trend regression: joinpoint, segmented and OKLS.

pub mod averaged;
mod censored_count;
pub mod fit;
mod gram_schmidt;
pub mod joinpoint;
mod optimise;
pub mod overdispersion;
mod probability;
pub mod resampling;
pub mod search;
pub mod segmented;
