//! One series' predictors, scaled.

use std::ops::Range;

use super::family::Family;
use epiknot_numerics::linalg::dot;
use epiknot_numerics::{Control, Result};

/// A series in order of x, which may repeat.
#[derive(Clone, Copy)]
pub struct Series<'a> {
    pub x: &'a [f64],
    pub y: &'a [f64],
    /// Each count's inclusive bounds, if any is censored. `y` is then the lower bound.
    pub count_bounds: Option<&'a [[f64; 2]]>,
    /// The square roots of the weights.
    pub sqrt_weight: &'a [f64],
    /// The exposure of a count, or a binomial's trials.
    pub exposure: Option<&'a [f64]>,
    pub offset: Option<&'a [f64]>,
    /// Row by row.
    pub covariates: &'a [f64],
    pub groups: Option<&'a [i64]>,
}

/// A knot in the closed gap between the distinct x values `cut - 1` and `cut`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Knot {
    pub location: f64,
    pub cut: usize,
    /// The lines on its two sides are fitted apart, and the knot lies where they cross.
    pub free: bool,
}

#[derive(Clone)]
pub struct Covariate {
    /// With mean 0 and mean square 1, unless they are constant.
    pub values: Vec<f64>,
    pub centre: f64,
    pub unit: f64,
}

/// The distinct x values that have events, or non-events.
pub struct InformativeX {
    pub distinct_x: Vec<u32>,
    /// How many of them lie before each cut.
    pub before: Vec<u32>,
}

impl InformativeX {
    /// `None` if every distinct x is marked.
    fn new(marks: impl Iterator<Item = bool>) -> Option<Self> {
        let (mut distinct_x, mut before) = (Vec::new(), vec![0]);
        for (x_index, marked) in (0..).zip(marks) {
            distinct_x.extend(marked.then_some(x_index));
            before.push(distinct_x.len() as u32);
        }
        (distinct_x.len() + 1 < before.len()).then_some(Self { distinct_x, before })
    }
}

pub struct Data {
    /// The distinct values of x, scaled to run from 0 to 1.
    pub distinct_x: Vec<f64>,
    first_row: Vec<u32>,
    pub span: f64,
    pub covariates: Vec<Covariate>,
    /// The degrees of freedom that the covariates take from the means at each x: 1 for a function of x, and 0
    /// for a covariate that is balanced over x.
    pub between_x_covariate_df: f64,
    /// Each row's group, numbered from 0; empty without groups.
    pub groups: Vec<u32>,
    pub group_count: usize,
    /// The distinct x values with events, and those with non-events, each omitted if it includes every x.
    pub informative: Vec<InformativeX>,
}

impl Data {
    pub fn new(series: &Series, family: Family, control: &Control) -> Result<Self> {
        let count = series.x.len();
        let span = series.x[count - 1] - series.x[0];
        let (mut distinct_x, mut first_row) = (Vec::with_capacity(count), Vec::with_capacity(count + 1));
        for (row, x) in series.x.iter().enumerate() {
            let x = (x - series.x[0]) / span;
            if distinct_x.last() != Some(&x) {
                distinct_x.push(x);
                first_row.push(row as u32);
            }
        }
        first_row.push(count as u32);
        let width = series.covariates.len() / count;
        let mut covariates = Vec::with_capacity(width);
        for column in 0..width {
            control.check()?;
            covariates.push(Covariate::new(series.covariates[column..].iter().step_by(width).copied()));
        }
        let mut labels = series.groups.unwrap_or_default().to_vec();
        labels.sort_unstable();
        labels.dedup();
        let (mut groups, group_count) = (Vec::new(), labels.len());
        for label in series.groups.unwrap_or_default() {
            control.check()?;
            groups.push(labels.partition_point(|other| other < label) as u32);
        }
        let mut data = Self {
            distinct_x,
            first_row,
            span,
            covariates,
            between_x_covariate_df: 0.0,
            groups,
            group_count,
            informative: Vec::new(),
        };
        for column in 0..width {
            control.check()?;
            data.between_x_covariate_df += data.compute_between_x_fraction(&data.covariates[column]);
        }
        if family != Family::Normal {
            data.record_informative_x(|row| series.y[row] > 0.0);
        }
        if family == Family::Binomial {
            data.record_informative_x(|row| {
                series.y[row] < series.exposure.map_or(1.0, |trials| trials[row])
            });
        }
        control.check().map(|()| data)
    }

    /// The fraction of a covariate's variance that lies between the values of x.
    fn compute_between_x_fraction(&self, covariate: &Covariate) -> f64 {
        let squares = (0..self.distinct_x.len()).map(|x_index| {
            let values = &covariate.values[self.get_rows(x_index..x_index + 1)];
            values.iter().sum::<f64>().powi(2) / values.len() as f64
        });
        squares.sum::<f64>() / self.get_row_count() as f64
    }

    fn record_informative_x(&mut self, predicate: impl Fn(usize) -> bool) {
        let marks =
            (0..self.distinct_x.len()).map(|x_index| self.get_rows(x_index..x_index + 1).any(&predicate));
        self.informative.extend(InformativeX::new(marks));
    }

    /// The same rows, with each run of distinct x values from one of `firsts` to the next merged into one bin.
    pub fn merge_bins(&self, firsts: &[usize]) -> Self {
        let bounds: Vec<usize> = firsts.iter().copied().chain([self.distinct_x.len()]).collect();
        let mean = |run: &[usize; 2]| {
            let above = |x_index: usize| {
                self.get_rows(x_index..x_index + 1).len() as f64
                    * (self.distinct_x[x_index] - self.distinct_x[run[0]])
            };
            self.distinct_x[run[0]]
                + (run[0]..run[1]).map(above).sum::<f64>() / self.get_rows(run[0]..run[1]).len() as f64
        };
        let mut distinct_x: Vec<f64> = bounds.array_windows().map(mean).collect();
        (distinct_x[0], distinct_x[firsts.len() - 1]) = (0.0, 1.0);
        Self {
            distinct_x,
            first_row: bounds.iter().map(|&x_index| self.first_row[x_index]).collect(),
            covariates: self.covariates.clone(),
            groups: self.groups.clone(),
            informative: Vec::new(),
            ..*self
        }
    }

    pub fn compute_mean_x(&self) -> f64 {
        let total =
            |x_index: usize| self.distinct_x[x_index] * self.get_rows(x_index..x_index + 1).len() as f64;
        (0..self.distinct_x.len()).map(total).sum::<f64>() / self.get_row_count() as f64
    }

    pub fn get_row_count(&self) -> usize {
        self.first_row[self.distinct_x.len()] as usize
    }

    /// The rows at a run of distinct x values.
    #[inline]
    pub fn get_rows(&self, distinct_x: Range<usize>) -> Range<usize> {
        self.first_row[distinct_x.start] as usize..self.first_row[distinct_x.end] as usize
    }

    /// Sums a value over the rows at each distinct x.
    pub fn sum_by_x(&self, value: impl Fn(usize) -> f64) -> Vec<f64> {
        (0..self.distinct_x.len())
            .map(|x_index| self.get_rows(x_index..x_index + 1).map(&value).sum())
            .collect()
    }

    /// The rows, with those at one distinct x in order of `key`, so that draws do not depend on the caller's order.
    pub fn sort_within_x(&self, key: &[f64]) -> Vec<usize> {
        let mut order: Vec<usize> = (0..key.len()).collect();
        for x_index in 0..self.distinct_x.len() {
            order[self.get_rows(x_index..x_index + 1)].sort_unstable_by(|&a, &b| key[a].total_cmp(&key[b]));
        }
        order
    }

    /// Sums a value over the rows of each group.
    pub fn sum_by_group(&self, value: impl Fn(usize) -> f64) -> Vec<f64> {
        let mut sums = vec![0.0; self.group_count];
        self.groups.iter().enumerate().for_each(|(row, &group)| sums[group as usize] += value(row));
        sums
    }

    /// The sum over groups of `factor` times s s', where s holds a group's sums of `value` at each distinct x and
    /// then of `value` times each of `covariates`.
    pub fn compute_group_products(
        &self,
        value: impl Fn(usize) -> f64,
        covariates: &[Covariate],
        factor: impl Fn(usize) -> f64,
    ) -> Vec<Vec<f64>> {
        let mut by_group: Vec<Vec<(usize, f64)>> = vec![Vec::new(); self.group_count];
        for x_index in 0..self.distinct_x.len() {
            for row in self.get_rows(x_index..x_index + 1) {
                let sums = &mut by_group[self.groups[row] as usize];
                match sums.last_mut() {
                    Some((last, sum)) if *last == x_index => *sum += value(row),
                    _ => sums.push((x_index, value(row))),
                }
            }
        }
        for (index, covariate) in covariates.iter().enumerate() {
            let totals = self.sum_by_group(|row| value(row) * covariate.values[row]);
            by_group
                .iter_mut()
                .zip(totals)
                .for_each(|(sums, total)| sums.push((self.distinct_x.len() + index, total)));
        }
        let size = self.distinct_x.len() + covariates.len();
        let mut products = vec![vec![0.0; size]; size];
        for (group, sums) in by_group.iter().enumerate() {
            for &(index, sum) in sums {
                let (row, scaled) = (&mut products[index], factor(group) * sum);
                sums.iter().for_each(|&(column, other)| row[column] += scaled * other);
            }
        }
        products
    }

    /// A segment's distinct x values, and where it starts and ends.
    #[inline]
    pub fn get_segment(&self, knots: &[Knot], index: usize) -> (Range<usize>, f64, f64) {
        let (first, start) =
            index.checked_sub(1).map_or((0, 0.0), |index| (knots[index].cut, knots[index].location));
        let (last, end) =
            knots.get(index).map_or((self.distinct_x.len(), 1.0), |knot| (knot.cut, knot.location));
        (first..last, start, end)
    }

    /// Visits each row with its segment and its distance from that segment's start.
    pub fn for_each_row(&self, knots: &[Knot], mut visit: impl FnMut(usize, usize, f64)) {
        for index in 0..=knots.len() {
            let (distinct_x, start, _) = self.get_segment(knots, index);
            for x_index in distinct_x {
                self.get_rows(x_index..x_index + 1)
                    .for_each(|row| visit(row, index, self.distinct_x[x_index] - start));
            }
        }
    }

    /// A free knot in the middle of a gap.
    pub fn create_free_knot(&self, cut: usize) -> Knot {
        Knot { location: self.distinct_x[cut - 1].midpoint(self.distinct_x[cut]), cut, free: true }
    }

    /// A knot held at a location inside the range.
    pub fn create_fixed_knot(&self, location: f64) -> Knot {
        Knot {
            location,
            cut: self
                .distinct_x
                .partition_point(|&x_index| x_index < location)
                .clamp(1, self.distinct_x.len() - 1),
            free: false,
        }
    }

    /// Fixed knots at `locations`, which are in the series' original units.
    pub fn create_knots(&self, series: &Series, locations: &[f64]) -> Vec<Knot> {
        locations
            .iter()
            .map(|location| self.create_fixed_knot(((location - series.x[0]) / self.span).clamp(0.0, 1.0)))
            .collect()
    }

    /// A knot's location in the series' original units; exactly an observed x if it lies on one.
    pub fn get_location(&self, knot: &Knot, x: &[f64]) -> f64 {
        let matching_x =
            [knot.cut - 1, knot.cut].into_iter().find(|&x_index| self.distinct_x[x_index] == knot.location);
        matching_x.map_or(x[0] + knot.location * self.span, |x_index| x[self.first_row[x_index] as usize])
    }
}

impl Covariate {
    pub fn new(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        let (count, first) = (values.len() as f64, values[0]);
        let centre = first + values.iter().map(|value| value - first).sum::<f64>() / count;
        values.iter_mut().for_each(|value| *value -= centre);
        let unit = (dot(&values, &values) / count).sqrt().max(f64::MIN_POSITIVE);
        values.iter_mut().for_each(|value| *value /= unit);
        Self { values, centre, unit }
    }
}
