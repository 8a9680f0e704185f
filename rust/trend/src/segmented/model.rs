//! Maximum likelihood for one series: scoring steps, each of which also moves the knots.

use std::borrow::Cow;

use super::data::{Covariate, Data, Knot, Series};
use super::descent::{Descent, SweepRange};
use super::family::Family;
use super::likelihood::{FitQuality, Likelihood};
use super::options::Options;
use super::solver::Solver;
use super::working::{Curve, WorkingProblem};
use epiknot_numerics::linalg::add_scaled;
use epiknot_numerics::{Control, Error, Result};

const MAX_STEPS: usize = 200;
const MAX_HALVINGS: i32 = 12;
/// Repeated steps this large in the predictor, with a gain below `STALLED_GAIN`, indicate separation.
const DIVERGENT_STEP: f64 = 0.2;
const STALLED_GAIN: f64 = 1e-2;
/// So does a segment whose rise has this standard error on the link scale.
const MAX_RISE_SE: f64 = 100.0;
/// A full scoring step that moves no linear predictor this far has reached its fixed point.
const NEGLIGIBLE_STEP: f64 = 1e-4;

/// A converged fit. Its curve and predictor leave out the model's straight line.
#[derive(Clone)]
pub struct State {
    pub curve: Curve,
    pub eta: Vec<f64>,
    pub quality: FitQuality,
    /// The minimum number of distinct x values that a segment was allowed.
    pub min_distinct_x: usize,
}

pub struct Model<'a> {
    pub data: &'a Data,
    pub likelihood: Likelihood,
    pub control: &'a Control,
    /// The knots in the series' original units, if they are given and not estimated.
    pub fixed_knots: &'a [f64],
    /// The fit without knots, which is now part of the offset.
    pub straight: Curve,
    /// That same fit as a state.
    pub null: State,
    /// The only working problem of a normal response without groups.
    constant: Option<WorkingProblem<'a>>,
}

impl<'a> Model<'a> {
    pub fn new(series: &Series, data: &'a Data, options: &'a Options, control: &'a Control) -> Result<Self> {
        let Options { family, ref names, ref fixed_knots, .. } = *options;
        let likelihood = Likelihood::new(series, family);
        control.check()?;
        let nuisance = if family == Family::NegativeBinomial { 0.01 } else { 0.0 };
        let quality = FitQuality { deviance: f64::INFINITY, objective: f64::INFINITY, nuisance };
        let start = State {
            curve: Curve::default(),
            eta: likelihood.compute_initial_predictor(),
            quality,
            min_distinct_x: 1,
        };
        let mut model = Self {
            data,
            likelihood,
            control,
            fixed_knots,
            straight: Curve::default(),
            null: start,
            constant: None,
        };
        model.validate_identifiability(names)?;
        let linear = family == Family::Normal && data.group_count == 0;
        model.constant = linear.then(|| model.build_working_problem(&model.null, 1.0, None));
        let mut null = model.converge(&[], &model.null, None)?.ok_or_else(|| {
            Error::Convergence(
                "Even a straight line has no finite maximum likelihood estimate (separation): all events, or none, lie at one end of x or in one \
                 level of a covariate. Merge or leave out that level, or use a longer series."
                    .into(),
            )
        })?;
        model.likelihood.validate_variance_ratio(data, &null.quality)?;
        model.likelihood.add_to_offset(&null.eta);
        null.eta.fill(0.0);
        let zero = Curve {
            knots: Vec::new(),
            lines: vec![[0.0; 2]],
            coefficients: vec![0.0; data.covariates.len()],
        };
        model.straight = std::mem::replace(&mut null.curve, zero);
        model.constant = linear.then(|| model.build_working_problem(&null, 1.0, None));
        model.null = null;
        Ok(model)
    }

    fn validate_identifiability(&self, names: &[String]) -> Result<()> {
        let (rows, groups) = (self.data.get_row_count(), self.data.group_count);
        if self.get_df(0) < 1.0 {
            return Err(Error::Data(format!(
                "{rows} rows are too few for {} coefficients. Use fewer covariates.",
                names.len() + 2
            )));
        }
        if groups == 1 || groups == rows && self.likelihood.family == Family::Normal {
            return Err(Error::Data(format!(
                "groups= splits {rows} rows into {groups} groups, but needs several groups with repeated measures. \
                 Check that column, or leave it out."
            )));
        }
        if names.is_empty() {
            return Ok(());
        }
        let ones = vec![1.0; rows];
        let working = WorkingProblem::new(self.data, &ones, &ones, 0.0, None, self.control);
        let mut solver = Solver::new(&working);
        self.control.check()?;
        solver.compute_sse(&[]).map(drop).ok_or_else(|| {
            let name = &names[solver.aliased.saturating_sub(2).min(names.len() - 1)];
            Error::Data(format!(
                "The term '{name}' is constant, or a linear combination of x and the terms before it. Leave it out."
            ))
        })
    }

    /// How many of `knots` have a position that is a parameter.
    pub fn count_estimated_knots(&self, knots: usize) -> usize {
        if self.fixed_knots.is_empty() { knots } else { 0 }
    }

    /// Rows minus parameters, counting each estimated knot's position as one.
    pub fn get_df(&self, knots: usize) -> f64 {
        let parameters = knots + self.count_estimated_knots(knots) + 2 + self.data.covariates.len();
        self.data.get_row_count() as f64 - parameters as f64
    }

    /// The fit with `knots` held. Scoring starts from the responses, since a straight line may be far off.
    pub fn fit_fixed_knots(&self, knots: &[Knot]) -> Result<State> {
        let (rows, df) = (self.data.get_row_count(), self.get_df(knots.len()));
        if df < 1.0 {
            return Err(Error::Data(format!(
                "{rows} rows are too few for {} coefficients. Give fewer knots=, or use fewer covariates.",
                rows as f64 - df
            )));
        }
        let quality = FitQuality { objective: f64::INFINITY, ..self.null.quality };
        let start = State { eta: self.likelihood.compute_initial_predictor(), quality, ..self.null.clone() };
        self.converge(knots, &start, None)?.ok_or_else(|| {
            Error::Convergence(
                "The model with these knots= has no unique finite fit: a segment has no events or no non-events, \
                 or a covariate is collinear with the broken line. Move or remove a knot, or remove that covariate."
                    .into(),
            )
        })
    }

    /// Whether one least squares fit is the whole answer.
    pub fn is_linear(&self) -> bool {
        self.constant.is_some()
    }

    pub fn is_clustered(&self) -> bool {
        self.data.group_count > 0 && self.likelihood.family != Family::Normal
    }

    pub fn is_perfect(&self, state: &State) -> bool {
        self.likelihood.family == Family::Normal
            && state.quality.deviance <= self.likelihood.rounding.max(1e-13 * self.null.quality.deviance)
    }

    pub fn get_variance_ratio(&self, state: &State) -> f64 {
        if self.likelihood.family == Family::Normal { state.quality.nuisance } else { 0.0 }
    }

    /// The least squares problem whose solution is a scoring step from `state`.
    pub fn get_working_problem(&self, state: &State) -> Cow<'_, WorkingProblem<'a>> {
        self.constant
            .as_ref()
            .map_or_else(|| Cow::Owned(self.build_working_problem(state, 1.0, None)), Cow::Borrowed)
    }

    /// The same for a fraction of the step, and with one more covariate.
    pub fn build_working_problem(
        &self,
        state: &State,
        step_fraction: f64,
        extra: Option<&Covariate>,
    ) -> WorkingProblem<'a> {
        let (weights, mut response) = self.likelihood.linearise(&state.eta, state.quality.nuisance);
        response.iter_mut().for_each(|residual| *residual *= step_fraction);
        add_scaled(&mut response, 1.0, &state.eta);
        WorkingProblem::new(
            self.data,
            &weights,
            &response,
            self.get_variance_ratio(state),
            extra,
            self.control,
        )
    }

    /// The fit that scoring reaches from `from` and `knots`, unless it diverges. The knots
    /// move if `min_distinct_x`, the minimum number of distinct x values in a segment, is given.
    pub fn converge(
        &self,
        knots: &[Knot],
        from: &State,
        min_distinct_x: Option<usize>,
    ) -> Result<Option<State>> {
        if let Some(working) = &self.constant {
            return self.take_step(working, knots, from, None).map(|state| {
                state.map(|state| State { min_distinct_x: min_distinct_x.unwrap_or(1), ..state })
            });
        }
        // The first step keeps the knots, and need not beat `from`, which has other knots.
        let Some((mut state, _)) = self.take_damped_step(knots, from, None, 3)? else { return Ok(None) };
        let mut stalled_step_count = 0;
        for _ in 0..MAX_STEPS {
            let Some((mut next, is_full)) =
                self.take_damped_step(&state.curve.knots, &state, min_distinct_x, MAX_HALVINGS)?
            else {
                break;
            };
            let gain = state.quality.objective - next.quality.objective;
            let moved = state
                .eta
                .iter()
                .zip(&next.eta)
                .fold(0.0, |largest, (old, new)| (new - old).abs().max(largest));
            let is_large_step = moved > DIVERGENT_STEP && self.likelihood.family != Family::Normal;
            if gain < self.compute_tolerance(&state) || self.is_perfect(&next) {
                if is_large_step {
                    break;
                }
                // A small gain may also come from a halved step, or from one that overshoots.
                if is_full && moved < NEGLIGIBLE_STEP || self.is_stationary(&next)? {
                    let finite = knots.is_empty() || self.is_determined(&next);
                    return Ok(
                        finite.then_some(State { min_distinct_x: min_distinct_x.unwrap_or(1), ..next })
                    );
                }
                match self.take_damped_step(&next.curve.knots, &next, None, MAX_HALVINGS)? {
                    Some((fixed, _)) if fixed.quality.objective < next.quality.objective => next = fixed,
                    _ => break,
                }
            }
            stalled_step_count = if is_large_step && gain < STALLED_GAIN * self.likelihood.objective_unit {
                stalled_step_count + 1
            } else {
                0
            };
            if stalled_step_count == 4 {
                break;
            }
            state = next;
        }
        Ok(None)
    }

    /// Whether the score for the coefficients is zero: the Newton decrement, with the knots held, is negligible.
    fn is_stationary(&self, state: &State) -> Result<bool> {
        // Each normal step solves for the coefficients exactly, and then minimises over the variance ratio.
        if self.likelihood.family == Family::Normal {
            return Ok(true);
        }
        let Some(full) = self.take_step(&self.get_working_problem(state), &state.curve.knots, state, None)?
        else {
            return Ok(false);
        };
        let weights = self.likelihood.linearise(&state.eta, state.quality.nuisance).0;
        let rows = weights.iter().zip(state.eta.iter().zip(&full.eta));
        let decrement: f64 = rows.map(|(weight, (old, new))| weight * (new - old).powi(2)).sum();
        Ok(decrement < 100.0 * self.compute_tolerance(state))
    }

    /// False if the standard error of a segment's rise exceeds `MAX_RISE_SE`, as under separation.
    fn is_determined(&self, state: &State) -> bool {
        if self.likelihood.family == Family::Normal || state.eta.iter().all(|eta| eta.abs() < 8.0) {
            return true;
        }
        let Some(inverse) =
            Solver::new(&self.get_working_problem(state)).compute_covariance(&state.curve.knots)
        else {
            return false;
        };
        let size = inverse.len().isqrt();
        let typical_weight = self.likelihood.weights.iter().sum::<f64>() / state.eta.len() as f64;
        (0..state.curve.lines.len()).all(|index| {
            let ((_, start, end), slope) = (self.data.get_segment(&state.curve.knots, index), 2 * index + 1);
            inverse[slope * size + slope] * (end - start).powi(2) * typical_weight < MAX_RISE_SE * MAX_RISE_SE
        })
    }

    /// A change in the objective that is too small to matter.
    pub fn compute_tolerance(&self, state: &State) -> f64 {
        let rounding = if self.likelihood.family == Family::Normal { 0.0 } else { self.likelihood.rounding };
        1e-9 * self.likelihood.objective_unit + 1e-13 * state.quality.objective.abs() + 10.0 * rounding
    }

    /// A scoring step, halved until it does not raise the objective, and whether it is the full step.
    fn take_damped_step(
        &self,
        knots: &[Knot],
        from: &State,
        min_distinct_x: Option<usize>,
        halvings: i32,
    ) -> Result<Option<(State, bool)>> {
        let mut best: Option<State> = None;
        for halving in 0..=halvings {
            self.control.check()?;
            let Some(next) = self.take_step(
                &self.build_working_problem(from, 0.5f64.powi(halving), None),
                knots,
                from,
                min_distinct_x,
            )?
            else {
                continue;
            };
            if next.quality.objective <= from.quality.objective + self.compute_tolerance(from) {
                return Ok(Some((next, halving == 0)));
            }
            match &best {
                Some(earlier)
                    if earlier.quality.objective < next.quality.objective && min_distinct_x.is_none() =>
                {
                    break;
                }
                _ => best = Some(next),
            }
        }
        Ok(best.map(|state| (state, false)))
    }

    fn take_step(
        &self,
        working: &WorkingProblem,
        knots: &[Knot],
        from: &State,
        min_distinct_x: Option<usize>,
    ) -> Result<Option<State>> {
        let mut descent = Descent::new(working, min_distinct_x.unwrap_or(1), self.control);
        let moved = min_distinct_x.map(|_| descent.descend_from(knots, SweepRange::Near)).transpose()?;
        let knots = moved.as_ref().map_or(knots, |placement| &placement.knots);
        let fixed: Vec<Knot> = knots.iter().map(|&knot| Knot { free: false, ..knot }).collect();
        let state = descent.solver.solve_curve(&fixed).map(|curve| {
            let eta = curve.evaluate_predictor(self.data);
            State {
                quality: self.likelihood.evaluate_fit(self.data, &eta, from.quality.nuisance),
                curve,
                eta,
                min_distinct_x: from.min_distinct_x,
            }
        });
        Ok(state.filter(|state| state.quality.objective.is_finite()))
    }
}
