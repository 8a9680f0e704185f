//! Sums of a column times powers of x over any run of distinct x values, in logarithmic time.
//!
//! Differences of running sums would lose a short run in a long series to rounding, so this keeps
//! blocks of blocks instead, each measured from its own first distinct x.

use std::ops::Range;

const BLOCK: usize = 16;

#[derive(Clone)]
pub struct Moments {
    pub by_x: Vec<f64>,
    levels: Vec<Vec<[f64; 3]>>,
}

/// Sums about one origin, moved to an origin `shift` earlier.
#[inline(always)]
pub fn shift_origin([sum, first, second]: [f64; 3], shift: f64) -> [f64; 3] {
    let moved = first + shift * sum;
    [sum, moved, second + shift * (first + moved)]
}

impl Moments {
    pub fn new(by_x: Vec<f64>, distinct_x: &[f64]) -> Self {
        let mut moments = Self { by_x, levels: Vec::new() };
        let (mut count, mut width) = (distinct_x.len(), 1);
        while count > 2 * BLOCK {
            (count, width) = (count / BLOCK, width * BLOCK);
            let level = (0..count).map(|block| {
                let mut sums = [0.0; 3];
                moments.add(
                    moments.levels.len(),
                    block * BLOCK..(block + 1) * BLOCK,
                    distinct_x,
                    distinct_x[block * width],
                    &mut sums,
                );
                sums
            });
            moments.levels.push(level.collect());
        }
        moments
    }

    /// The sums of the column times 1, d and d², where d is the distance from the run's first distinct x.
    #[inline]
    pub fn sum_range(&self, Range { mut start, mut end }: Range<usize>, distinct_x: &[f64]) -> [f64; 3] {
        let (origin, mut sums, mut level) = (distinct_x[start], [0.0; 3], 0);
        while end - start > 2 * BLOCK {
            let full_blocks = start.div_ceil(BLOCK)..end / BLOCK;
            self.add(level, start..full_blocks.start * BLOCK, distinct_x, origin, &mut sums);
            self.add(level, full_blocks.end * BLOCK..end, distinct_x, origin, &mut sums);
            (start, end, level) = (full_blocks.start, full_blocks.end, level + 1);
        }
        self.add(level, start..end, distinct_x, origin, &mut sums);
        sums
    }

    #[inline(always)]
    fn add(&self, level: usize, items: Range<usize>, distinct_x: &[f64], origin: f64, sums: &mut [f64; 3]) {
        let mut add = |part: [f64; 3]| *sums = [sums[0] + part[0], sums[1] + part[1], sums[2] + part[2]];
        if level == 0 {
            for (value, x_index) in self.by_x[items.clone()].iter().zip(&distinct_x[items]) {
                let distance = x_index - origin;
                add([*value, value * distance, value * distance * distance]);
            }
        } else {
            let width = BLOCK.pow(level as u32);
            items.for_each(|block| {
                add(shift_origin(self.levels[level - 1][block], distinct_x[block * width] - origin))
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_run_equals_direct_sums() {
        let distinct_x: Vec<f64> = (0..9000).map(|x_index| f64::from(x_index).sqrt()).collect();
        let values: Vec<f64> = (0..9000).map(|x_index| 2.0 + f64::from(x_index).sin()).collect();
        let moments = Moments::new(values.clone(), &distinct_x);
        for (start, length) in
            (0..9000).step_by(211).flat_map(|start| [2, 33, 600, 9000].map(|length| (start, length)))
        {
            let run = start..9000.min(start + length);
            for (power, sum) in moments.sum_range(run.clone(), &distinct_x).into_iter().enumerate() {
                let direct: f64 = run
                    .clone()
                    .map(|index| values[index] * (distinct_x[index] - distinct_x[start]).powi(power as i32))
                    .sum();
                assert!((sum / direct - 1.0).abs() < 1e-12);
            }
        }
    }
}
