//! The C functions that the Cython sampler calls, through the capsule `_core.distributions.SAMPLER_API`.
//!
//! `cython/core_api.pxi` declares the same types in the same order. Change [`CAPSULE_NAME`] with them, so
//! that a sampler compiled for other declarations fails on import.
//!
//! # Safety
//! Each array pointer must be valid for `count` initialised values, and no two may overlap.

use std::ffi::{CStr, c_int};
use std::slice::{from_raw_parts, from_raw_parts_mut};

use epiknot_distributions::families::{Family, Sampling, Transform};
use epiknot_distributions::quantiles::{self, Base, Evaluation, QuantileTable, Shape};
use epiknot_numerics::simd::{self, vectorised};

pub const CAPSULE_NAME: &CStr = c"epiknot.sampler_api.v1";

type BlockFunction = unsafe extern "C" fn(*mut f64, usize);

#[repr(C)]
pub struct SamplerApi {
    exp: BlockFunction,
    expm1: BlockFunction,
    log: BlockFunction,
    log1p: BlockFunction,
    get_representation: extern "C" fn(usize, &mut Base, &mut Transform) -> c_int,
    convert_parameters: unsafe extern "C" fn(usize, *mut f64, *mut f64, *mut f64, *mut f64, usize),
    build_shapes: unsafe extern "C" fn(Base, *const f64, *const f64, *mut Shape, usize),
    evaluate: extern "C" fn(&Shape, f64) -> Evaluation,
    compute_quantile: extern "C" fn(&Shape, f64) -> f64,
    build_table: extern "C" fn(&Shape) -> Box<QuantileTable>,
    free_table: extern "C" fn(Option<Box<QuantileTable>>),
    compute_tails: unsafe extern "C" fn(Base, *const Shape, *mut f64, *mut f64, usize),
    compute_quantiles: unsafe extern "C" fn(Base, *const Shape, Option<&QuantileTable>, *mut f64, usize),
}

/// A [`BlockFunction`] that applies a formula in place.
macro_rules! block_function {
    (|$x:ident| $formula:expr) => {{
        unsafe extern "C" fn apply(values: *mut f64, count: usize) {
            // SAFETY: the module's contract.
            let values = unsafe { from_raw_parts_mut(values, count) };
            vectorised(
                #[inline(always)]
                move || {
                    for value in values {
                        let $x = *value;
                        *value = $formula;
                    }
                },
            )
        }
        apply
    }};
}

pub static SAMPLER_API: SamplerApi = SamplerApi {
    exp: block_function!(|x| simd::exp(x)),
    expm1: block_function!(|x| simd::exp_m1(x)),
    // A subnormal has lost digits. Treating it as 0 sends its row to the sampler's logarithmic path.
    log: block_function!(|x| if x < f64::MIN_POSITIVE { f64::NEG_INFINITY } else { simd::ln(x) }),
    log1p: block_function!(|x| simd::ln_1p(x)),
    get_representation,
    convert_parameters,
    build_shapes,
    evaluate,
    compute_quantile,
    build_table,
    free_table,
    compute_tails,
    compute_quantiles,
};

fn get_sampling(family_index: usize) -> Option<&'static Sampling> {
    Family::ALL.get(family_index)?.definition().sampling.as_ref()
}

/// Returns 0 if `family_index` is not that of a continuous family.
extern "C" fn get_representation(family_index: usize, base: &mut Base, transform: &mut Transform) -> c_int {
    let Some(sampling) = get_sampling(family_index) else { return 0 };
    (*base, *transform) = (sampling.base, sampling.transform);
    1
}

unsafe extern "C" fn convert_parameters(
    family_index: usize,
    centre: *mut f64,
    scale: *mut f64,
    a: *mut f64,
    b: *mut f64,
    count: usize,
) {
    if let Some(sampling) = get_sampling(family_index) {
        // SAFETY: the module's contract.
        (sampling.convert_parameters)(
            [centre, scale, a, b].map(|column| unsafe { from_raw_parts_mut(column, count) }),
        );
    }
}

unsafe extern "C" fn build_shapes(
    base: Base,
    a: *const f64,
    b: *const f64,
    shapes: *mut Shape,
    count: usize,
) {
    // SAFETY: the module's contract.
    let (a, b, shapes) =
        unsafe { (from_raw_parts(a, count), from_raw_parts(b, count), from_raw_parts_mut(shapes, count)) };
    for row in 0..count {
        let is_repeat = row > 0 && a[row] == a[row - 1] && b[row] == b[row - 1];
        shapes[row] = if is_repeat { shapes[row - 1] } else { Shape::new(base, a[row], b[row]) };
    }
}

extern "C" fn evaluate(shape: &Shape, z: f64) -> Evaluation {
    shape.evaluate(z)
}

extern "C" fn compute_quantile(shape: &Shape, log_odds: f64) -> f64 {
    quantiles::compute_quantile(shape, log_odds)
}

extern "C" fn build_table(shape: &Shape) -> Box<QuantileTable> {
    Box::new(QuantileTable::new(shape))
}

extern "C" fn free_table(_table: Option<Box<QuantileTable>>) {}

unsafe extern "C" fn compute_tails(
    base: Base,
    shapes: *const Shape,
    below: *mut f64,
    above: *mut f64,
    count: usize,
) {
    // SAFETY: the module's contract.
    let (shapes, below, above) = unsafe {
        (from_raw_parts(shapes, count), from_raw_parts_mut(below, count), from_raw_parts_mut(above, count))
    };
    quantiles::compute_tails(base, shapes, below, above)
}

unsafe extern "C" fn compute_quantiles(
    base: Base,
    shapes: *const Shape,
    table: Option<&QuantileTable>,
    values: *mut f64,
    count: usize,
) {
    // SAFETY: the module's contract.
    let (shapes, values) = unsafe { (from_raw_parts(shapes, count), from_raw_parts_mut(values, count)) };
    quantiles::compute_quantiles(base, shapes, table, values)
}
