//! From a covariate to the table of a term: its distinct values, and their B-splines.

/// Each key's code, and each code's first row and number of rows. Codes go in order of appearance.
pub fn factorise_keys(keys: &[u64]) -> (Vec<u32>, Vec<i64>, Vec<i64>) {
    const EMPTY: u32 = u32::MAX;
    fn find_slot(slots: &[(u64, u32)], key: u64) -> usize {
        let mixed = (key ^ (key >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut slot = (mixed >> (64 - slots.len().ilog2())) as usize;
        while slots[slot].1 != EMPTY && slots[slot].0 != key {
            slot = (slot + 1) & (slots.len() - 1);
        }
        slot
    }
    let (mut slots, mut first, mut counts) = (vec![(0, EMPTY); 1 << 12], Vec::new(), Vec::new());
    let codes = keys.iter().enumerate().map(|(row, &key)| {
        let slot = find_slot(&slots, key);
        if slots[slot].1 == EMPTY {
            slots[slot] = (key, first.len() as u32);
            first.push(row as i64);
            counts.push(0);
        }
        let code = slots[slot].1;
        counts[code as usize] += 1;
        if 3 * first.len() > slots.len() {
            let larger = vec![(0, EMPTY); 2 * slots.len()];
            for entry in std::mem::replace(&mut slots, larger).into_iter().filter(|entry| entry.1 != EMPTY) {
                let slot = find_slot(&slots, entry.0);
                slots[slot] = entry;
            }
        }
        code
    });
    (codes.collect(), first, counts)
}

/// Fills each x's first cubic B-spline and the four values from there, for even `intervals` from `low` to
/// `high`. Beyond those the splines are extrapolated linearly.
pub fn evaluate_splines(
    x: &[f64],
    (low, high): (f64, f64),
    intervals: u32,
    starts: &mut [u32],
    values: &mut [f64],
) {
    let scale = f64::from(intervals) / (high - low);
    for ((x, start), values) in x.iter().zip(starts).zip(values.as_chunks_mut::<4>().0) {
        let position = (x - low) * scale;
        *start = (position as u32).min(intervals - 1);
        let t = position - f64::from(*start);
        let (inside, beyond) = (t.clamp(0.0, 1.0), (t - 1.0).max(0.0));
        let (square, cube) = (inside * inside + 2.0 * beyond, inside * inside * inside + 3.0 * beyond);
        let sixths = [
            1.0 + 3.0 * (square - t) - cube,
            4.0 - 6.0 * square + 3.0 * cube,
            1.0 + 3.0 * (t + square - cube),
            cube,
        ];
        *values = sixths.map(|sixth| sixth * (1.0 / 6.0));
    }
}

/// The L1 norm of each column of a table of splines whose rows occur `counts` times.
pub fn compute_column_norms(starts: &[u32], values: &[f64], counts: &[f64], columns: usize) -> Vec<f64> {
    let mut runs = vec![[0.0; 4]; columns];
    for ((&start, values), &count) in starts.iter().zip(values.as_chunks::<4>().0).zip(counts) {
        let run = &mut runs[start as usize];
        *run = std::array::from_fn(|step| run[step] + count * values[step].abs());
    }
    (0..columns).map(|column| (0..=column.min(3)).map(|step| runs[column - step][step]).sum()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_survive_the_growth_of_the_hash_table() {
        let keys: Vec<_> = (0..30_000u64).map(|row| ((row * 7919 % 10_000) as f64).to_bits()).collect();
        let (codes, first, counts) = factorise_keys(&keys);
        assert_eq!(counts, vec![3; 10_000]);
        assert!(keys.iter().zip(codes).all(|(&key, code)| keys[first[code as usize] as usize] == key));
    }
}
