//! Loops of constant length, expanded in the source.
//!
//! LLVM flattens `#[inline(always)]` calls before it optimises them. A short loop in an arithmetic
//! primitive would be analysed and unrolled again at each of thousands of uses, which dominates the build.

/// Runs `body` for each constant `index` below `count`, which is a constant of at most 24.
macro_rules! unroll {
    ($index:ident < $count:expr => $body:expr) => {
        const { assert!($count <= 24) };
        unroll!(@each $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23);
    };
    (@each $index:ident, $count:expr, $body:expr, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body;
        }
    )*};
}
