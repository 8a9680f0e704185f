//! The x86-64 instruction sets that kernels are compiled for. Other architectures have vectors in their baseline.

use std::sync::LazyLock;

#[derive(Clone, Copy)]
pub enum Level {
    Baseline,
    Avx2,
    Avx512,
}

macro_rules! define_level {
    ($is_supported:ident, $run:ident, $($feature:tt),*) => {
        fn $is_supported() -> bool {
            $(is_x86_feature_detected!($feature))&&*
        }

        $(#[target_feature(enable = $feature)])*
        pub fn $run<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
    };
}

define_level!(has_avx2, run_with_avx2, "avx2", "fma", "bmi1", "bmi2", "lzcnt", "popcnt");
define_level!(
    has_avx512,
    run_with_avx512,
    "avx512f",
    "avx512bw",
    "avx512cd",
    "avx512dq",
    "avx512vl",
    "avx2",
    "fma",
    "bmi1",
    "bmi2",
    "lzcnt",
    "popcnt"
);

pub static LEVEL: LazyLock<Level> = LazyLock::new(|| {
    if has_avx512() {
        Level::Avx512
    } else if has_avx2() {
        Level::Avx2
    } else {
        Level::Baseline
    }
});
