//! The table of copulas, which Python reads too.

use super::closed_form::{self, ClosedForm};
use super::elliptical::{Elliptical, Gaussian};
use super::form::Form;
use super::student::Student;

/// An unrotated copula.
pub struct FormDefinition {
    pub name: &'static str,
    /// The code in R's GJRM.
    pub r_name: &'static str,
    pub link: &'static str,
    /// The predictor at which Kendall's tau is about 0.999; infinite if tau stays lower.
    pub max_predictor: f64,
    /// Whether tau is never negative, so that the copula has rotations.
    pub is_one_sided: bool,
    /// Builds the copula from its degrees of freedom.
    pub(super) build: fn(f64) -> Box<dyn Form>,
}

pub const FORMS: &[FormDefinition] = &[
    FormDefinition {
        name: "gaussian",
        r_name: "N",
        link: "atanh",
        max_predictor: 7.15,
        is_one_sided: false,
        build: |_| Box::new(Elliptical(Gaussian)),
    },
    FormDefinition {
        name: "student_t",
        r_name: "T",
        link: "atanh",
        max_predictor: 7.15,
        is_one_sided: false,
        build: |df| Box::new(Elliptical(Student::new(df))),
    },
    FormDefinition {
        name: "frank",
        r_name: "F",
        link: "identity",
        max_predictor: 4000.0,
        is_one_sided: false,
        build: |_| Box::new(ClosedForm(closed_form::Frank)),
    },
    FormDefinition {
        name: "amh",
        r_name: "AMH",
        link: "atanh",
        max_predictor: f64::INFINITY,
        is_one_sided: false,
        build: |_| Box::new(ClosedForm(closed_form::AliMikhailHaq)),
    },
    FormDefinition {
        name: "fgm",
        r_name: "FGM",
        link: "atanh",
        max_predictor: f64::INFINITY,
        is_one_sided: false,
        build: |_| Box::new(ClosedForm(closed_form::Morgenstern)),
    },
    FormDefinition {
        name: "plackett",
        r_name: "PL",
        link: "log",
        max_predictor: 15.6,
        is_one_sided: false,
        build: |_| Box::new(ClosedForm(closed_form::Plackett)),
    },
    FormDefinition {
        name: "clayton",
        r_name: "C",
        link: "log",
        max_predictor: 7.6,
        is_one_sided: true,
        build: |_| Box::new(ClosedForm(closed_form::Clayton)),
    },
    FormDefinition {
        name: "joe",
        r_name: "J",
        link: "log(theta - 1)",
        max_predictor: 7.6,
        is_one_sided: true,
        build: |_| Box::new(ClosedForm(closed_form::Joe)),
    },
    FormDefinition {
        name: "gumbel",
        r_name: "G",
        link: "log(theta - 1)",
        max_predictor: 6.9,
        is_one_sided: true,
        build: |_| Box::new(ClosedForm(closed_form::Gumbel)),
    },
    FormDefinition {
        name: "galambos",
        r_name: "GAL",
        link: "log",
        max_predictor: 6.9,
        is_one_sided: true,
        build: |_| Box::new(ClosedForm(closed_form::Galambos)),
    },
];
