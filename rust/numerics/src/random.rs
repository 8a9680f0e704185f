//! Random streams that do not depend on which thread does the work.

use rand::SeedableRng;

pub type Stream = rand_xoshiro::Xoshiro256PlusPlus;

/// The stream of one resample, series or chain, named by its `path` below `seed`.
pub fn create_stream(seed: u64, path: &[u64]) -> Stream {
    Stream::seed_from_u64(derive_seed(seed, path))
}

/// A seed for a part of the work that makes streams of its own.
pub fn derive_seed(seed: u64, path: &[u64]) -> u64 {
    path.iter().fold(mix_bits(seed), |state, &step| mix_bits(state ^ step))
}

/// The SplitMix64 output function.
fn mix_bits(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn nearby_seeds_and_paths_give_distinct_streams() {
        let mut seeds = HashSet::new();
        for seed in 0..20 {
            assert!(seeds.insert(derive_seed(seed, &[])));
            for first in 0..20 {
                assert!(seeds.insert(derive_seed(seed, &[first])));
                for second in 0..20 {
                    assert!(seeds.insert(derive_seed(seed, &[first, second])));
                }
            }
        }
    }
}
