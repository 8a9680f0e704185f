//! Progress reporting and cancellation for a running kernel.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::{Error, Result};

/// A kernel calls [`Control::check`] or [`Control::advance`] several times a second.
#[derive(Default)]
pub struct Control {
    stopped: AtomicBool,
    // On a separate cache line from `stopped`, to avoid false sharing.
    counts: Counts,
}

#[derive(Default)]
#[repr(align(128))]
struct Counts {
    done: AtomicU64,
    total: AtomicU64,
}

impl Control {
    /// Adds `steps` to the total amount of work.
    pub fn add_steps(&self, steps: usize) {
        self.counts.total.fetch_add(steps as u64, Relaxed);
    }

    /// Records finished steps, and fails if the caller asked to stop.
    pub fn advance(&self, steps: usize) -> Result<()> {
        self.counts.done.fetch_add(steps as u64, Relaxed);
        self.check()
    }

    /// Fails if the caller asked to stop.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.stopped.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }

    pub fn stop(&self) {
        self.stopped.store(true, Relaxed);
    }

    /// The completed and total step counts.
    pub fn progress(&self) -> (u64, u64) {
        let Counts { done, total } = &self.counts;
        (done.load(Relaxed), total.load(Relaxed))
    }
}
