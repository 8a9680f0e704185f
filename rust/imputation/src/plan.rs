//! What all chains of a model share: the schedule, the fixed part of the design, and each target's predictors.

use epiknot_numerics::random::create_stream;
use epiknot_numerics::{Control, Result};

use crate::design::SharedDesign;
use crate::frame::Schedule;
use crate::groups::Groups;
use crate::model::{Model, Target};

pub struct Plan<'a> {
    pub model: &'a Model<'a>,
    pub schedule: Schedule,
    pub design: SharedDesign,
    pub targets: Vec<TargetPlan>,
    pub groups: Option<Groups<'a>>,
}

pub struct TargetPlan {
    pub observed_rows: Vec<u32>,
    /// The terms that predict the target.
    pub terms: Vec<usize>,
    /// The design columns of the intercept, of `terms`, and then of their splines.
    pub design_columns: Vec<usize>,
    /// The derived columns, in dependency order, and the terms that a draw of the target changes.
    pub changed_derived: Vec<usize>,
    pub changed_terms: Vec<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(model: &'a Model<'a>, control: &Control) -> Result<Self> {
        model.validate()?;
        let schedule = Schedule::new(model)?;
        // A fixed stream, so that the knots are the same in every call.
        let frame = schedule.initialise_frame(model, &mut create_stream(0, &[]));
        let smooth_terms: Vec<Vec<usize>> = model
            .targets
            .iter()
            .zip(&schedule.missing_rows)
            .map(|(target, rows)| find_smooth_terms(model, target, rows))
            .collect();
        let all_smooth_terms = smooth_terms.iter().flatten().copied().collect();
        let design = SharedDesign::new(model, &all_smooth_terms, &frame, &schedule.all_rows, control)?;
        let plan_target = |(target, smooth_terms): (_, &Vec<usize>)| {
            TargetPlan::new(model, target, smooth_terms, &schedule, &design)
        };
        let targets = model.targets.iter().zip(&smooth_terms).map(plan_target).collect();
        Ok(Self { model, schedule, design, targets, groups: model.groups.as_deref().map(Groups::new) })
    }
}

/// Returns the predictors of `target` that get splines: the smooth terms that are observed in most of its `missing_rows`.
///
/// Two columns that are missing in the same row predict each other. Their linear slopes multiply to less than 1, but
/// the local slopes of two curves need not, and the chain would then drift away from the data.
fn find_smooth_terms(model: &Model, target: &Target, missing_rows: &[u32]) -> Vec<usize> {
    if target.method != "residual" {
        return Vec::new();
    }
    let is_observed = |column: usize| {
        let imputed_count =
            missing_rows.iter().filter(|&&row| model.columns[column][row as usize].is_nan()).count();
        2 * imputed_count < missing_rows.len()
    };
    let is_smooth =
        |term: &usize| model.smooth_terms.contains(term) && model.terms[*term].list_inputs().all(is_observed);
    target.predictors.iter().copied().filter(is_smooth).collect()
}

impl TargetPlan {
    fn new(
        model: &Model,
        target: &Target,
        smooth_terms: &[usize],
        schedule: &Schedule,
        design: &SharedDesign,
    ) -> Self {
        // A predictor computed from the target's last draw would feed that draw back.
        let is_feedback = model.flag_dependents(target.column, true);
        let mut terms = target.predictors.clone();
        terms.retain(|&term| !model.terms[term].reads_any(&is_feedback));
        let mut design_columns = vec![0];
        design_columns.extend(terms.iter().map(|&term| design.bases[term].first_column));
        let smooth_predictors = terms.iter().filter(|term| smooth_terms.contains(term));
        design_columns.extend(smooth_predictors.flat_map(|&term| design.bases[term].list_splines()));
        let is_changed = model.flag_dependents(target.column, false);
        let mut changed_derived = schedule.derived_order.clone();
        changed_derived.retain(|&index| is_changed[model.derived[index].column]);
        let changed_terms =
            (0..model.terms.len()).filter(|&term| model.terms[term].reads_any(&is_changed)).collect();
        let is_observed = |row: &u32| !model.columns[target.column][*row as usize].is_nan();
        let observed_rows = schedule.all_rows.iter().copied().filter(is_observed).collect();
        Self { observed_rows, terms, design_columns, changed_derived, changed_terms }
    }
}
