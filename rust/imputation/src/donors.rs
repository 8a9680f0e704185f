//! Finds observed rows whose fitted means are near that of a missing row.

use std::ops::Range;

use crate::linear::select_by_weight;

pub const MAX_DONOR_COUNT: usize = 10;
/// The search for donors that satisfy a row's bounds examines at most this many observed rows.
const MAX_SEARCH_LENGTH: usize = 4096;

/// The observed rows in the order of their fitted means.
pub struct DonorPool {
    /// Means times `factor`. Single precision halves the cost of sorting and searching.
    keys: Vec<f32>,
    factor: f64,
    /// For each key, its index among the observed rows.
    indices: Vec<u32>,
    /// The sum of the weights before each key, and then the total.
    cumulative_weights: Vec<f64>,
}

impl DonorPool {
    /// `means` must be centred and not empty. Without `weights`, donors are equally likely.
    pub fn new(means: &[f64], weights: Option<&[f64]>) -> Self {
        let largest = means.iter().map(|mean| mean.abs().to_bits()).max().map_or(0.0, f64::from_bits);
        let factor = largest.max(f64::MIN_POSITIVE).recip();
        let pack = |(index, mean): (usize, &f64)| {
            u64::from(flip_negative(((mean * factor) as f32).to_bits()) ^ SIGN_BIT) << 32 | index as u64
        };
        let entries = sort_by_upper_half(means.iter().enumerate().map(pack).collect());
        let keys = entries
            .iter()
            .map(|entry| f32::from_bits(flip_negative((entry >> 32) as u32 ^ SIGN_BIT)))
            .collect();
        let indices: Vec<u32> = entries.iter().map(|&entry| entry as u32).collect();
        let mut cumulative_weights = vec![0.0; means.len() + 1];
        let mut total = 0.0;
        for (cumulative, &index) in cumulative_weights[1..].iter_mut().zip(&indices) {
            total += weights.map_or(1.0, |weights| weights[index as usize]);
            *cumulative = total;
        }
        Self { keys, factor, indices, cumulative_weights }
    }

    /// Draws one of the `count` observed rows nearest to `mean`, by weight.
    pub fn draw_donor(&self, mean: f64, count: usize, uniforms: [f64; 2]) -> usize {
        let (key, count) = ((mean * self.factor) as f32, count.min(self.keys.len()));
        let position = self.keys.partition_point(|&other| other < key);
        let (first, last) = (position.saturating_sub(count), position.min(self.keys.len() - count));
        let is_improved = |&start: &usize| key - self.keys[start] > self.keys[start + count] - key;
        let start = first + (first..last).filter(is_improved).count();
        let position = self.select_in_range(start..start + count, uniforms[0]);
        self.indices[self.draw_among_ties(position, uniforms[1])] as usize
    }

    /// Like `draw_donor`, among the observed rows that are admissible.
    pub fn draw_admissible_donor(
        &self,
        mean: f64,
        count: usize,
        uniforms: [f64; 2],
        is_admissible: impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let key = (mean * self.factor) as f32;
        let nearest = self.keys.partition_point(|&other| other < key).min(self.keys.len() - 1);
        let start = self.draw_among_ties(nearest, uniforms[1]);
        let mut searched = start..start;
        let (mut donors, mut weights, mut found_count) = ([0; MAX_DONOR_COUNT], [0.0; MAX_DONOR_COUNT], 0);
        while found_count < count && searched.len() < self.keys.len().min(MAX_SEARCH_LENGTH) {
            let extends_left = searched.end == self.keys.len()
                || (searched.start > 0
                    && key - self.keys[searched.start - 1] < self.keys[searched.end] - key);
            let position = if extends_left { searched.start - 1 } else { searched.end };
            searched = searched.start.min(position)..searched.end.max(position + 1);
            if is_admissible(self.indices[position] as usize) {
                donors[found_count] = self.indices[position] as usize;
                weights[found_count] =
                    self.cumulative_weights[position + 1] - self.cumulative_weights[position];
                found_count += 1;
            }
        }
        (found_count > 0).then(|| donors[select_by_weight(&weights[..found_count], uniforms[0])])
    }

    /// For each observed row, the fraction of flagged rows among it and its `count` neighbours.
    pub fn compute_local_fractions(&self, flags: &[bool], count: usize) -> Vec<f64> {
        let mut cumulative = vec![0u32; flags.len() + 1];
        for (position, &index) in self.indices.iter().enumerate() {
            cumulative[position + 1] = cumulative[position] + u32::from(flags[index as usize]);
        }
        let width = flags.len().min(count + 1);
        let mut fractions = vec![0.0; flags.len()];
        for (position, &index) in self.indices.iter().enumerate() {
            let start = position.saturating_sub(count / 2).min(flags.len() - width);
            fractions[index as usize] =
                f64::from(cumulative[start + width] - cumulative[start]) / width as f64;
        }
        fractions
    }

    fn select_in_range(&self, range: Range<usize>, uniform: f64) -> usize {
        let (before, after) = (self.cumulative_weights[range.start], self.cumulative_weights[range.end]);
        let threshold = before + uniform * (after - before);
        range.start
            + self.cumulative_weights[range.start + 1..range.end].partition_point(|&sum| sum <= threshold)
    }

    /// Rows with equal means are equally near, so the order of the rows must not decide between them.
    fn draw_among_ties(&self, position: usize, uniform: f64) -> usize {
        let key = self.keys[position];
        let is_tied = |other: usize| self.keys.get(other) == Some(&key);
        if !is_tied(position + 1) && !is_tied(position.wrapping_sub(1)) {
            return position;
        }
        let start = self.keys[..position].partition_point(|&other| other < key);
        let end = position + 1 + self.keys[position + 1..].partition_point(|&other| other <= key);
        self.select_in_range(start..end, uniform)
    }
}

const SIGN_BIT: u32 = 1 << 31;

/// Inverts the magnitude of a negative float, so that the bits are ordered as signed integers.
fn flip_negative(bits: u32) -> u32 {
    bits ^ (((bits as i32) >> 31) as u32 >> 1)
}

/// A stable radix sort.
fn sort_by_upper_half(mut entries: Vec<u64>) -> Vec<u64> {
    const DIGIT_BITS: usize = 11;
    let get_digit =
        |entry: u64, pass: usize| (entry >> (32 + pass * DIGIT_BITS)) as usize % (1 << DIGIT_BITS);
    let mut offsets = [[0u32; 1 << DIGIT_BITS]; 3];
    for &entry in &entries {
        (0..3).for_each(|pass| offsets[pass][get_digit(entry, pass)] += 1);
    }
    let mut sorted = vec![0; entries.len()];
    for (pass, offsets) in offsets.iter_mut().enumerate() {
        let mut total = 0;
        for offset in offsets.iter_mut() {
            (*offset, total) = (total, total + *offset);
        }
        for &entry in &entries {
            let offset = &mut offsets[get_digit(entry, pass)];
            sorted[*offset as usize] = entry;
            *offset += 1;
        }
        std::mem::swap(&mut entries, &mut sorted);
    }
    entries
}
