//! A copula in any rotation, evaluated in logs on a block of rows.

use super::form::{Form, Jets, Points, Proposal, Slopes};
use super::table::FORMS;
use epiknot_numerics::autodiff::{BLOCK, Dual1, Dual3, Lane, Real};
use epiknot_numerics::simd::vectorised;
use epiknot_numerics::special::log_cdf;

pub struct Copula {
    form: Box<dyn Form>,
    signs: [f64; 3],
}

impl Copula {
    /// A negative sign reflects U, V or s. Only `"student_t"` reads `df`.
    pub fn new(name: &str, signs: [f64; 3], df: f64) -> Option<Self> {
        let definition = FORMS.iter().find(|definition| definition.name == name)?;
        Some(Self { form: (definition.build)(df), signs })
    }

    pub fn proposal_kind(&self) -> Proposal {
        self.form.proposal_kind()
    }

    pub fn compute_proposal(&self, at: Points) -> Lane {
        let sign = if self.proposal_kind() == Proposal::ConditionalQuantile { self.signs[1] } else { 1.0 };
        self.form.compute_proposal(at.with_signs(self.signs), self.signs[0] < 0.0).map(|value| value * sign)
    }

    fn reflect(&self, above: [bool; 2]) -> [bool; 2] {
        [0, 1].map(|index| above[index] != (self.signs[index] < 0.0))
    }

    /// ln P(U <= u | V = v), or ln P(U > u | V = v) if `above`.
    pub fn conditional(&self, at: Points, above: bool, out: &mut Jets) {
        self.form.conditional(at.with_signs(self.signs), self.reflect([above; 2])[0], out)
    }

    /// ln P(U <= u, V <= v), with each inequality reversed where `above` says so. b may be infinite.
    pub fn corner(&self, at: Points, above: [bool; 2], out: &mut Slopes) {
        let edges = at.rows().filter(|&row| at.get(1, row).is_infinite()).count();
        if edges < at.rows().len() {
            self.form.corner(at.with_signs(self.signs), self.reflect(above), out);
        }
        vectorised(
            #[inline(always)]
            || {
                for row in if edges > 0 { at.rows() } else { 0..0 } {
                    let (a, b) = (at.get(0, row), at.get(1, row));
                    let margin = -(if above[0] { a } else { -a }).softplus();
                    let edge =
                        Dual1::constant(if (b > 0.0) != above[1] { margin } else { f64::NEG_INFINITY });
                    Dual1::select(b.is_infinite(), edge, Dual1::load(out, row)).store(out, row);
                }
            },
        )
    }

    /// [`Self::corner`] with every derivative. Those in a and b are the conditional probabilities.
    pub fn corner_jets(&self, at: Points, above: [bool; 2], out: &mut Jets) {
        let (mut corner, mut conditional_on_v, mut conditional_on_u) = ([[0.0; BLOCK]; 3], *out, *out);
        self.corner(at, above, &mut corner);
        self.conditional(at, above[0], &mut conditional_on_v);
        self.form.conditional(
            at.with_signs(self.signs).swapped(),
            self.reflect(above)[1],
            &mut conditional_on_u,
        );
        let signs = above.map(|above| if above { -1.0 } else { 1.0 });
        vectorised(
            #[inline(always)]
            || {
                let (at, above, signs, mut jets) = (at, above, signs, *out);
                for row in at.rows() {
                    let value = Dual1::load(&corner, row);
                    let (a, b) = (Dual1::variable(at.get(0, row), 0), Dual1::variable(at.get(1, row), 0));
                    // The logarithms of the corner's slopes, each with its own variable second.
                    let (along_a, along_b) =
                        (Dual3::load(&conditional_on_u, row), Dual3::load(&conditional_on_v, row));
                    let (of_a, of_b) = (log_cdf::logistic(a), log_cdf::logistic(b));
                    let (a_weight, b_weight) = (of_a.lower + of_a.upper, of_b.lower + of_b.upper);
                    let da = signs[0] * Real::exp(a_weight.value + along_a.value - value.value);
                    let db = signs[1] * Real::exp(b_weight.value + along_b.value - value.value);
                    let ds = value.gradient[0];
                    let inner = Dual3 {
                        value: value.value,
                        gradient: [da, db, ds],
                        hessian: [
                            da * (a_weight.gradient[0] + along_a.gradient[1] - da),
                            db * (along_b.gradient[0] - da),
                            db * (b_weight.gradient[0] + along_b.gradient[1] - db),
                            da * (along_a.gradient[2] - ds),
                            db * (along_b.gradient[2] - ds),
                            value.hessian[0],
                        ],
                    };
                    let margin = of_a.mirrored_if(above[0]).lower;
                    let edge =
                        Dual3::variable(0.0, 0).chain(value.value, margin.gradient[0], margin.hessian[0]);
                    Dual3::select(b.value.is_infinite(), edge, inner).store(&mut jets, row);
                }
                *out = jets;
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_corners_of_every_rotation_add_up_to_the_margins() {
        let a: Lane = std::array::from_fn(|row| (row % 16) as f64 - 7.3);
        let b: Lane = std::array::from_fn(|row| (row / 16) as f64 - 8.1);
        for name in FORMS.iter().map(|definition| definition.name) {
            for signs in [[1.0, 1.0, 1.0], [-1.0, 1.0, 1.0], [-1.0, -1.0, 1.0], [1.0, -1.0, -1.0]] {
                let copula = Copula::new(name, signs, 4.0).unwrap();
                let corner = |above| {
                    let mut out = [[0.0; BLOCK]; 3];
                    copula.corner(Points::new(&a, &b, &[1.3; BLOCK], BLOCK), above, &mut out);
                    out[0].map(f64::exp)
                };
                for side in [false, true] {
                    let (first, second, third) =
                        (corner([side, false]), corner([side, true]), corner([!side, true]));
                    for row in 0..BLOCK {
                        let u = log_cdf::logistic(a[row]).mirrored_if(side).lower.exp();
                        let v = log_cdf::logistic(b[row]).upper.exp();
                        assert!(
                            ((first[row] + second[row]) / u - 1.0).abs() < 1e-10,
                            "{name} {signs:?} {row}"
                        );
                        assert!(
                            ((second[row] + third[row]) / v - 1.0).abs() < 1e-10,
                            "{name} {signs:?} {row}"
                        );
                    }
                }
            }
        }
    }
}
