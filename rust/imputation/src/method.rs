//! Dispatches one visit to a column to the method that draws its values.

use epiknot_numerics::random::Stream;
use epiknot_numerics::{Control, Error, Result};
use rand::RngExt;

use crate::expression::{gather, scatter};
use crate::glm;
use crate::gram::Gram;
use crate::groups::Groups;
use crate::linear::Regression;
use crate::model::Target;
use crate::numeric::{Cache, Problem};
use crate::scale::Scale;

/// The state of one column's method in one chain.
pub enum Method {
    Residual(Cache),
    Matching(Cache),
    Normal,
    Glm(Box<dyn glm::Sampler>),
}

/// The rows of one visit. For a cluster-level column they are groups.
pub struct Visit<'a> {
    /// All rows of the column.
    pub values: &'a [f64],
    pub missing_rows: &'a [u32],
    /// The lower and upper bound of each missing row, or nothing.
    pub bounds: &'a [[f64; 2]],
    pub groups: Option<&'a Groups<'a>>,
}

impl Method {
    pub fn new(target: &Target) -> Result<Self> {
        let method = match target.method.as_str() {
            "residual" => Self::Residual(Cache::default()),
            "pmm" => Self::Matching(Cache::default()),
            // Bounds need the censored likelihood of the normal family.
            "normal" if !target.has_bounds() => Self::Normal,
            name => Self::Glm(glm::create_sampler(name, target.level_count)?),
        };
        if target.level_count > 0 && target.delta != 0.0 && method.has_linear_predictor() {
            return Err(Error::Data(format!(
                "The method {:?} has no log odds to which a delta can be added. Use \"logistic\", \"multinomial\" \
                 or \"ordinal\".",
                target.method
            )));
        }
        Ok(method)
    }

    /// Whether the method is fitted from the Gram matrix of the observed rows.
    pub fn has_linear_predictor(&self) -> bool {
        !matches!(self, Self::Glm(_))
    }

    /// Returns a value for each missing row.
    pub fn draw(
        &mut self,
        target: &Target,
        regression: Regression,
        visit: &Visit,
        stream: &mut Stream,
        control: &Control,
    ) -> Result<Vec<f64>> {
        let &Visit { values, missing_rows, bounds, groups } = visit;
        if regression.fit_rows.is_empty() && (self.has_linear_predictor() || bounds.is_empty()) {
            return Err(Error::Data("There is no observed value to fit. Exclude the column.".into()));
        }
        if target.condition.is_some()
            && let Self::Residual(cache) = self
        {
            *cache = Cache::default();
        }
        let observed = gather(values, regression.fit_rows);
        let group_means =
            groups.map_or_else(Vec::new, |groups| compute_contextual_columns(&regression, groups));
        let mut regression: Regression = regression;
        if groups.is_some() {
            regression.columns.extend(group_means.iter().map(Vec::as_slice));
            regression.gram = Gram::compute(&regression.columns, regression.fit_rows, control)?;
        }
        let level_count = target.level_count;
        let problem = Problem { regression, observed, missing_rows, bounds, groups, level_count, control };
        let mut draws = match self {
            Self::Residual(cache) => problem.draw_local_residuals(cache, stream)?,
            Self::Matching(cache) => problem.draw_matches(cache, stream)?,
            Self::Normal => problem.draw_normal_values(stream)?,
            Self::Glm(sampler) => draw_from_glm(sampler.as_mut(), target, &problem, values, stream)?,
        };
        if level_count == 0 && target.delta != 0.0 {
            draws.iter_mut().for_each(|draw| *draw += target.delta);
            draws.iter_mut().zip(bounds).for_each(|(draw, &[lower, upper])| *draw = draw.clamp(lower, upper));
        }
        if draws.iter().any(|draw| !draw.is_finite()) {
            return Err(Error::Data(
                "A drawn value is not finite. Rescale the column, or use another method.".into(),
            ));
        }
        Ok(draws)
    }
}

/// The group means of the linear terms, whose effects between groups may differ from those within groups.
fn compute_contextual_columns(regression: &Regression, groups: &Groups) -> Vec<Vec<f64>> {
    let terms = &regression.columns[1..regression.linear_count];
    terms.iter().map(|column| groups.broadcast(&groups.compute_means(column))).collect()
}

fn draw_from_glm(
    sampler: &mut dyn glm::Sampler,
    target: &Target,
    problem: &Problem,
    values: &[f64],
    stream: &mut Stream,
) -> Result<Vec<f64>> {
    let &Problem { ref regression, missing_rows, bounds, control, .. } = problem;
    let group_effects = draw_group_effects(target, problem, stream.random())?;
    let mut columns = regression.columns[1..regression.linear_count].to_vec();
    columns.extend(group_effects.iter().map(Vec::as_slice));
    let expand_bound = |side: usize| {
        let to_optional = |pair: &[f64; 2]| if pair[side].is_finite() { pair[side] } else { f64::NAN };
        let mut expanded = vec![f64::NAN; values.len()];
        scatter(&mut expanded, missing_rows, &bounds.iter().map(to_optional).collect::<Vec<_>>());
        expanded
    };
    let [lower, upper] = [0, 1].map(|side| (!bounds.is_empty()).then(|| expand_bound(side)));
    let has_offsets = target.level_count > 0 && target.delta != 0.0;
    let offsets = vec![target.delta; if has_offsets { missing_rows.len() } else { 0 }];
    let design = glm::Design { columns: &columns, fit_rows: regression.fit_rows, missing_rows };
    let response = glm::Response { values, lower: lower.as_deref(), upper: upper.as_deref() };
    let mut draws = vec![0.0; missing_rows.len()];
    sampler.draw(&design, &response, &offsets, stream, &mut draws, control)?;
    Ok(draws)
}

/// Draws group effects from linear mixed models of the response, or of each level's indicator.
///
/// A GLM takes them as predictors, and so estimates their scale on its own link.
fn draw_group_effects(target: &Target, problem: &Problem, seed: u64) -> Result<Vec<Vec<f64>>> {
    let Problem { regression, observed, control, .. } = problem;
    let Some(groups) = problem.groups.filter(|_| !observed.is_empty()) else { return Ok(Vec::new()) };
    let responses: Vec<Vec<f64>> = if target.level_count == 0 || target.method == "ordinal" {
        vec![observed.clone()]
    } else {
        let indicate = |level| observed.iter().map(|&code| f64::from(code == level as f64)).collect();
        (1..target.level_count).map(indicate).collect()
    };
    let mut stream = epiknot_numerics::random::create_stream(seed, &[]);
    let draw_effects = |response: &Vec<f64>| {
        let centred = Scale::Identity.transform_and_centre(response);
        Ok(groups.draw_mixed_model(regression, &centred, &mut stream, control)?.group_effects)
    };
    responses.iter().map(draw_effects).collect()
}
