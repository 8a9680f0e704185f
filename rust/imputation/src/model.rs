//! The specification of a chain, and the dependencies between its columns.

use epiknot_numerics::{Error, Result};

use crate::expression::Program;

/// A column to impute. The fields are described in `epiknot/_core/imputation.pyi`.
pub struct Target {
    pub name: String,
    pub column: usize,
    pub method: String,
    pub level_count: usize,
    pub predictors: Vec<usize>,
    pub lower: Option<Program>,
    pub upper: Option<Program>,
    pub condition: Option<Program>,
    pub otherwise: f64,
    pub delta: f64,
    pub is_cluster_level: bool,
}

impl Target {
    pub(crate) fn has_bounds(&self) -> bool {
        self.lower.is_some() || self.upper.is_some()
    }
}

/// A column whose NaN rows are computed from other columns.
pub struct DerivedColumn {
    pub name: String,
    pub column: usize,
    pub program: Program,
}

pub struct Model<'a> {
    pub columns: Vec<&'a [f64]>,
    pub terms: Vec<Program>,
    pub smooth_terms: Vec<usize>,
    pub targets: Vec<Target>,
    pub derived: Vec<DerivedColumn>,
    pub groups: Option<Vec<u32>>,
}

impl Model<'_> {
    pub fn count_rows(&self) -> usize {
        self.columns.first().map_or(0, |column| column.len())
    }

    /// The columns that a chain writes: the targets, then the derived columns.
    pub fn list_outputs(&self) -> impl Iterator<Item = usize> {
        self.targets
            .iter()
            .map(|target| target.column)
            .chain(self.derived.iter().map(|derived| derived.column))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let row_count = self.count_rows();
        let mut term_indices =
            self.targets.iter().flat_map(|target| &target.predictors).chain(&self.smooth_terms);
        let is_valid = u32::try_from(row_count).is_ok()
            && self.columns.iter().all(|column| column.len() == row_count)
            && self.groups.as_ref().is_none_or(|groups| groups.len() == row_count)
            && self.list_outputs().all(|column| column < self.columns.len())
            && term_indices.all(|&term| term < self.terms.len());
        if !is_valid {
            return Err(Error::Data(
                "The model's columns differ in length, or an index is out of range.".into(),
            ));
        }
        match self.targets.iter().find(|target| target.is_cluster_level && self.groups.is_none()) {
            Some(target) => {
                Err(Error::Data(format!("The cluster-level column '{}' needs groups=.", target.name)))
            }
            None => Ok(()),
        }
    }

    /// Flags `column` and the columns computed from it; optionally also those imputed under a condition on it.
    pub(crate) fn flag_dependents(&self, column: usize, follows_conditions: bool) -> Vec<bool> {
        let conditions = self.targets.iter().filter(|_| follows_conditions);
        let edges: Vec<(usize, &Program)> = conditions
            .filter_map(|target| Some((target.column, target.condition.as_ref()?)))
            .chain(self.derived.iter().map(|derived| (derived.column, &derived.program)))
            .collect();
        let mut flags = vec![false; self.columns.len()];
        flags[column] = true;
        while let Some((output, _)) =
            edges.iter().find(|(output, program)| !flags[*output] && program.reads_any(&flags))
        {
            flags[*output] = true;
        }
        flags
    }

    /// Orders the derived columns so that each follows its inputs.
    pub(crate) fn sort_derived(&self) -> Result<Vec<usize>> {
        let mut pending: Vec<usize> = (0..self.derived.len()).collect();
        let mut order = Vec::new();
        while !pending.is_empty() {
            let is_pending = |column| pending.iter().any(|&index| self.derived[index].column == column);
            let is_ready = |&index: &usize| !self.derived[index].program.list_inputs().any(is_pending);
            let Some(position) = pending.iter().position(is_ready) else {
                let names: Vec<_> =
                    pending.iter().map(|&index| format!("'{}'", self.derived[index].name)).collect();
                return Err(Error::Data(format!(
                    "The derived columns {} have a circular definition. Define one of them from other columns.",
                    names.join(", ")
                )));
            };
            order.push(pending.remove(position));
        }
        Ok(order)
    }

    /// Orders the targets so that each follows the targets in its condition and bounds, where no cycle prevents it.
    ///
    /// Conditions and bounds then hold at the end of every iteration.
    pub(crate) fn sort_targets(&self) -> Vec<usize> {
        let dependents: Vec<_> =
            self.targets.iter().map(|target| self.flag_dependents(target.column, false)).collect();
        let mut pending: Vec<usize> = (0..self.targets.len()).collect();
        let mut order = Vec::new();
        while !pending.is_empty() {
            let is_ready = |&index: &usize| {
                let Target { lower, upper, condition, .. } = &self.targets[index];
                [lower, upper, condition].into_iter().flatten().all(|program| {
                    pending.iter().all(|&other| other == index || !program.reads_any(&dependents[other]))
                })
            };
            order.push(pending.remove(pending.iter().position(is_ready).unwrap_or(0)));
        }
        order
    }
}
