//! Moves knots to an exact local minimum of a working problem's SSE.
//!
//! Muggeo's (2003) iteration covers long distances, but the SSE has a kink at every distinct x and the
//! minimum often lies on one. So the final steps are exact: a knot either lies where two lines fitted
//! apart cross inside its gap, or on a distinct x (Hudson 1966).

use super::data::{Data, Knot};
use super::solver::Solver;
use super::working::WorkingProblem;
use epiknot_numerics::{Control, Result};

#[derive(Clone)]
pub struct Placement {
    pub knots: Vec<Knot>,
    pub sse: f64,
}

/// How far a sweep looks for a better location for each knot.
#[derive(Clone, Copy, PartialEq)]
pub enum SweepRange {
    Near,
    Everywhere,
}

pub struct Descent<'a> {
    pub solver: Solver<'a>,
    data: &'a Data,
    /// The minimum number of distinct x values in a segment.
    min_distinct_x: usize,
    control: &'a Control,
    /// Smaller gains are rounding.
    resolution: f64,
    trial: Vec<Knot>,
}

impl<'a> Descent<'a> {
    pub fn new(working: &'a WorkingProblem<'a>, min_distinct_x: usize, control: &'a Control) -> Self {
        let (solver, resolution) = (Solver::new(working), 1e-14 * working.get_response_squares());
        Self { solver, data: working.data, min_distinct_x, control, resolution, trial: Vec::new() }
    }

    /// The local minimum below some knots; its SSE is infinite if the model is undetermined there.
    pub fn descend_from(&mut self, knots: &[Knot], sweep_range: SweepRange) -> Result<Placement> {
        let mut best = Placement { knots: knots.to_vec(), sse: f64::INFINITY };
        self.data.enforce_spacing(&mut best.knots, 0, self.min_distinct_x);
        self.trial.clear();
        self.trial.extend(best.knots.iter().map(|&knot| Knot { free: false, ..knot }));
        self.accept_if_better(&mut best);
        // Each sweep but the last lowers the SSE by more than `resolution`.
        loop {
            let before = best.sse;
            self.control.check()?;
            while self.take_muggeo_step(&mut best) {
                self.control.check()?;
            }
            for index in 0..best.knots.len() {
                self.relocate(&mut best, index, SweepRange::Near)?;
            }
            if best.sse >= before && sweep_range == SweepRange::Everywhere {
                for index in 0..best.knots.len() {
                    self.relocate(&mut best, index, sweep_range)?;
                }
            }
            if best.sse >= before {
                return Ok(best);
            }
        }
    }

    /// Some knots and the best one to add to them. There must be room for it.
    pub fn add_best_knot(&mut self, knots: &[Knot]) -> Result<Vec<Knot>> {
        let mut best = Placement { knots: Vec::new(), sse: f64::INFINITY };
        let (first, last) = self.data.get_feasible_cuts(self.min_distinct_x).into_inner();
        for cut in (first..=last).step_by(1 + (last - first) / 200) {
            self.control.check()?;
            self.trial.clear();
            self.trial.extend(knots);
            self.data.insert(&mut self.trial, cut, self.min_distinct_x);
            self.accept_if_better(&mut best);
        }
        Ok(best.knots)
    }

    /// Where the lines beside a free knot cross, by the last solve.
    fn compute_intersection(&self, index: usize) -> f64 {
        let (_, start, location) = self.data.get_segment(&self.trial, index);
        let ([value, slope], [next_value, next_slope]) =
            (self.solver.get_line(index), self.solver.get_line(index + 1));
        location + (value + slope * (location - start) - next_value) / (next_slope - slope)
    }

    /// Muggeo's step, halved until it helps or stays within the knots' own gaps.
    fn take_muggeo_step(&mut self, best: &mut Placement) -> bool {
        self.trial.clear();
        self.trial.extend(best.knots.iter().map(|&knot| Knot { free: true, ..knot }));
        if self.solver.compute_sse(&self.trial).is_none() {
            return false;
        }
        self.solver.back_substitute();
        let steps =
            (0..best.knots.len()).map(|index| self.compute_intersection(index) - best.knots[index].location);
        let steps: Vec<f64> =
            steps.map(|step| if step.is_nan() { 0.0 } else { step.clamp(-1.0, 1.0) }).collect();
        for halvings in 0..8 {
            for ((trial, knot), step) in self.trial.iter_mut().zip(&best.knots).zip(&steps) {
                *trial = self.data.create_fixed_knot(knot.location + step / f64::from(1 << halvings));
            }
            self.data.enforce_spacing(&mut self.trial, 0, self.min_distinct_x);
            if self.trial.iter().zip(&best.knots).all(|(trial, knot)| trial.cut.abs_diff(knot.cut) <= 1) {
                return false;
            }
            if self.accept_if_better(best) {
                return true;
            }
        }
        false
    }

    /// Tries one knot in other gaps: those nearby, and ever more sparsely those further off.
    fn relocate(&mut self, best: &mut Placement, index: usize, sweep_range: SweepRange) -> Result<()> {
        let (mut others, open) = (best.knots.clone(), self.data.get_feasible_cuts(self.min_distinct_x));
        let (current_cut, mut distance) = (others.remove(index).cut, 0);
        while distance <= if sweep_range == SweepRange::Near { 1 } else { self.data.distinct_x.len() } {
            self.control.check()?;
            let cuts = [current_cut.checked_sub(distance), (distance > 0).then_some(current_cut + distance)];
            for cut in cuts.into_iter().flatten().filter(|cut| open.contains(cut)) {
                self.trial.clone_from(&others);
                self.data.insert(&mut self.trial, cut, self.min_distinct_x);
                self.accept_if_better(best);
            }
            distance += 1 + distance.saturating_sub(48) / 12;
        }
        Ok(())
    }

    /// Solves the trial, holding at its gap's edge each free knot that would leave it, and keeps
    /// the result if it is better.
    fn accept_if_better(&mut self, best: &mut Placement) -> bool {
        loop {
            let Some(sse) =
                self.solver.compute_sse(&self.trial).filter(|&sse| sse < best.sse - self.resolution)
            else {
                return false;
            };
            self.solver.back_substitute();
            let mut first_out = (f64::INFINITY, None);
            for (index, knot) in self.trial.iter().enumerate().filter(|(_, knot)| knot.free) {
                let crossing = self.compute_intersection(index);
                let inside =
                    crossing.max(self.data.distinct_x[knot.cut - 1]).min(self.data.distinct_x[knot.cut]);
                let fraction = ((inside - knot.location) / (crossing - knot.location)).min(1.0);
                if inside != crossing && fraction < first_out.0 {
                    first_out = (fraction, Some((index, inside)));
                }
            }
            if let Some((index, edge)) = first_out.1 {
                (self.trial[index].location, self.trial[index].free) = (edge, false);
                continue;
            }
            let settled = |(index, &knot): (usize, &Knot)| Knot {
                location: if knot.free { self.compute_intersection(index) } else { knot.location },
                ..knot
            };
            best.knots.clear();
            best.knots.extend(self.trial.iter().enumerate().map(settled));
            best.sse = sse;
            return true;
        }
    }
}
