//! Thins the parabolas that reach a block of nodes to those that are lowest somewhere.
//!
//! Each lane is one node. A round keeps each lane's lowest parabola, and takes from the
//! span of every other the values where the retained one is no higher. An empty span is dropped.

use super::costs::Parabola;
use epiknot_numerics::simd::{Lanes, WIDTH};

#[derive(Clone, Copy)]
struct Candidate {
    parabola: Parabola<Lanes>,
    /// The parabola's minimum value; infinite in the lanes where it has been dropped.
    minimum: Lanes,
    low: Lanes,
    high: Lanes,
    parent: f64,
}

/// The lowest parabola in each lane.
#[derive(Clone, Copy)]
pub struct LowestParabola {
    pub parabola: Parabola<Lanes>,
    pub minimum: Lanes,
    pub parent: Lanes,
}

impl LowestParabola {
    /// Nothing yet; only a parabola lower than `cap` will count.
    #[inline(always)]
    pub fn below(cap: Lanes) -> Self {
        Self { parabola: Parabola::default(), minimum: cap, parent: Lanes::splat(-1.0) }
    }

    #[inline(always)]
    pub fn update(&mut self, parabola: &Parabola<Lanes>, minimum: Lanes, parent: f64) {
        let is_lower = minimum.less_than(self.minimum);
        self.parabola.square = is_lower.select(parabola.square, self.parabola.square);
        self.parabola.linear = is_lower.select(parabola.linear, self.parabola.linear);
        self.parabola.constant = is_lower.select(parabola.constant, self.parabola.constant);
        self.parent = is_lower.select(Lanes::splat(parent), self.parent);
        self.minimum = is_lower.select(minimum, self.minimum);
    }
}

#[derive(Default)]
pub struct Envelope {
    candidates: Vec<Candidate>,
    pub retained: Vec<LowestParabola>,
}

impl Envelope {
    /// Adds a parabola in the lanes, and over the span, where it is below `cap`.
    #[inline(always)]
    pub fn add(&mut self, parabola: Parabola<Lanes>, minimum: Lanes, cap: Lanes, parent: f64) {
        let per_square = Lanes::splat(1.0) / parabola.square;
        let (centre, half_width) = (parabola.linear * per_square, ((cap - minimum) * per_square).sqrt());
        let minimum = minimum.less_than(cap).select(minimum, Lanes::INFINITY);
        self.candidates.push(Candidate {
            parabola,
            minimum,
            low: centre - half_width,
            high: centre + half_width,
            parent,
        });
    }

    /// Fills `retained`, starting from the lowest of all the parabolas offered.
    #[inline(always)]
    pub fn prune(&mut self, mut lowest: LowestParabola) {
        self.retained.clear();
        self.retained.push(lowest);
        while !self.candidates.is_empty() {
            let (mut next, mut remaining_count) = (LowestParabola::below(Lanes::INFINITY), 0);
            for index in 0..self.candidates.len() {
                let mut candidate = self.candidates[index];
                candidate.subtract_dominated_span(&lowest.parabola);
                next.update(&candidate.parabola, candidate.minimum, candidate.parent);
                self.candidates[remaining_count] = candidate;
                remaining_count += usize::from(candidate.minimum.less_than(Lanes::INFINITY).any());
            }
            self.candidates.truncate(remaining_count);
            self.retained.push(next);
            lowest = next;
        }
    }

    /// The retained parabolas as (lane, parent, parabola), in order of lane.
    #[inline(always)]
    pub fn for_each_retained(&self, mut visit: impl FnMut(usize, usize, Parabola<f64>)) {
        for lane in 0..WIDTH {
            for retained in self.retained.iter().take_while(|retained| retained.parent.0[lane] >= 0.0) {
                visit(lane, retained.parent.0[lane] as usize, retained.parabola.extract_lane(lane));
            }
        }
    }
}

impl Candidate {
    /// Narrows the span to where this is below `other`, which is at least as low.
    #[inline(always)]
    fn subtract_dominated_span(&mut self, other: &Parabola<Lanes>) {
        let square = self.parabola.square - other.square;
        let linear = self.parabola.linear - other.linear;
        let constant = self.parabola.constant - other.constant;
        let discriminant = linear * linear - square * constant;
        let stable = linear + discriminant.sqrt().copysign(linear);
        let (first, second) = (stable / square, constant / stable);
        let (left, right) = (first.min(second), first.max(second));
        // A wider parabola is the lower one outside the crossings, a narrower one between them.
        let wider = square.less_than(Lanes::ZERO);
        let low = wider.select(self.low.less_than(left).select(self.low, right), left);
        let high = wider.select(right.less_than(self.high).select(self.high, left), right);
        (self.low, self.high) = (self.low.max(low), self.high.min(high));
        let alive = Lanes::ZERO.less_than(discriminant) & self.low.less_than(self.high);
        self.minimum = alive.select(self.minimum, Lanes::INFINITY);
    }
}
