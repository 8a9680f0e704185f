//! The kernels' arguments. Each struct reads the named tuple of that name in `joint/model/kernel_arguments.py`.

use epiknot_joint::log_density::WhiteningTransform;
use epiknot_joint::{hazard, integral, marker, posterior};
use ndarray::{Array1, Array2};
use numpy::{PyReadonlyArray1, PyReadonlyArray2, PyUntypedArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

pub type FloatVector<'py> = PyReadonlyArray1<'py, f64>;
pub type FloatMatrix<'py> = PyReadonlyArray2<'py, f64>;
type IndexVector<'py> = PyReadonlyArray1<'py, i64>;

fn borrow_row_major<'a>(matrix: &'a FloatMatrix) -> PyResult<&'a [f64]> {
    if !matrix.is_c_contiguous() {
        return Err(PyValueError::new_err("the array must be C-contiguous"));
    }
    Ok(matrix.as_slice()?)
}

pub fn borrow_rows<'a>(matrix: &'a FloatMatrix) -> PyResult<Vec<&'a [f64]>> {
    Ok(borrow_row_major(matrix)?.chunks(matrix.shape()[1].max(1)).collect())
}

fn copy_rows(matrix: &FloatMatrix) -> Vec<Vec<f64>> {
    matrix.as_array().rows().into_iter().map(|row| row.to_vec()).collect()
}

fn copy_vector(vector: &FloatVector) -> Array1<f64> {
    vector.as_array().to_vec().into()
}

fn copy_matrix(matrix: &FloatMatrix) -> Array2<f64> {
    matrix.as_array().as_standard_layout().into_owned()
}

pub fn build_transform(centre: &FloatVector, factor: &FloatMatrix) -> WhiteningTransform {
    WhiteningTransform { centre: copy_vector(centre), factor: copy_matrix(factor) }
}

#[derive(FromPyObject)]
struct HazardColumn<'py> {
    target: usize,
    slot: usize,
    values: FloatVector<'py>,
}

#[derive(FromPyObject)]
pub struct HazardPart<'py> {
    stage: usize,
    starts: IndexVector<'py>,
    log_weights: Option<FloatVector<'py>>,
    columns: Vec<HazardColumn<'py>>,
}

impl HazardPart<'_> {
    pub fn borrow(&self) -> PyResult<hazard::HazardPart<'_>> {
        let columns = self.columns.iter().map(|HazardColumn { target, slot, values }| {
            Ok(hazard::HazardColumn { target: *target, slot: *slot, values: values.as_slice()? })
        });
        Ok(hazard::HazardPart {
            stage: self.stage,
            starts: self.starts.as_slice()?,
            log_weights: self.log_weights.as_ref().map(|values| values.as_slice()).transpose()?,
            columns: columns.collect::<PyResult<_>>()?,
        })
    }
}

#[derive(FromPyObject)]
pub struct HazardBatch<'py> {
    pub person_count: usize,
    pub parts: Vec<HazardPart<'py>>,
}

#[derive(FromPyObject)]
pub struct MarkerVisits<'py> {
    person: IndexVector<'py>,
    fixed: FloatMatrix<'py>,
    random: FloatMatrix<'py>,
    residuals: FloatVector<'py>,
    reference_coefficients: FloatVector<'py>,
    gram_factor: FloatMatrix<'py>,
}

impl MarkerVisits<'_> {
    pub fn borrow(&self) -> PyResult<marker::MarkerVisits<'_>> {
        Ok(marker::MarkerVisits {
            person: self.person.as_slice()?,
            fixed: borrow_row_major(&self.fixed)?,
            random: borrow_row_major(&self.random)?,
            residuals: self.residuals.as_slice()?,
            reference_coefficients: self.reference_coefficients.as_slice()?,
            gram_factor: borrow_row_major(&self.gram_factor)?,
        })
    }
}

#[derive(FromPyObject)]
struct SymmetricRule<'py> {
    points: FloatMatrix<'py>,
    weights: Vec<f64>,
}

#[derive(FromPyObject)]
pub struct QuadratureRule<'py> {
    principal: SymmetricRule<'py>,
    orthogonal: SymmetricRule<'py>,
    pass_count: usize,
}

impl From<QuadratureRule<'_>> for integral::QuadratureRule {
    fn from(QuadratureRule { principal, orthogonal, pass_count }: QuadratureRule) -> Self {
        let [principal, orthogonal] = [principal, orthogonal]
            .map(|rule| integral::SymmetricRule::new(&copy_rows(&rule.points), &rule.weights));
        Self { principal, orthogonal, pass_count }
    }
}

#[derive(FromPyObject)]
struct GammaPrior {
    shape: f64,
    rate: f64,
}

#[derive(FromPyObject)]
pub struct LinearPrior<'py> {
    rows: FloatMatrix<'py>,
    means: Vec<f64>,
    precision: Option<GammaPrior>,
}

impl From<LinearPrior<'_>> for posterior::LinearPrior {
    fn from(LinearPrior { rows, means, precision }: LinearPrior) -> Self {
        Self { rows: copy_rows(&rows), means, precision: precision.map(|gamma| (gamma.shape, gamma.rate)) }
    }
}

#[derive(FromPyObject)]
pub struct VariancePrior {
    shape: f64,
    sigma_mean: f64,
    sd_mean: f64,
    concentration: f64,
}

impl From<VariancePrior> for posterior::VariancePrior {
    fn from(VariancePrior { shape, sigma_mean, sd_mean, concentration }: VariancePrior) -> Self {
        Self { shape, sigma_mean, sd_mean, concentration }
    }
}

#[derive(FromPyObject)]
struct ShearTerm<'py> {
    lead: Vec<f64>,
    rows: FloatMatrix<'py>,
}

#[derive(FromPyObject)]
pub struct Shear<'py> {
    centre: Vec<f64>,
    shifted_indices: Vec<usize>,
    terms: Vec<ShearTerm<'py>>,
}

impl From<Shear<'_>> for posterior::Shear {
    fn from(Shear { centre, shifted_indices, terms }: Shear) -> Self {
        let terms = terms.into_iter().map(|term| (term.lead, copy_rows(&term.rows))).collect();
        Self { centre, shifted_indices, terms }
    }
}

#[derive(FromPyObject)]
pub struct Subsample<'py> {
    pub weights: FloatVector<'py>,
    centre: FloatVector<'py>,
    whitening: FloatMatrix<'py>,
    slope: FloatVector<'py>,
    curvature: FloatMatrix<'py>,
}

impl From<Subsample<'_>> for posterior::QuadraticCorrection {
    fn from(subsample: Subsample) -> Self {
        Self {
            centre: copy_vector(&subsample.centre),
            whitening: copy_matrix(&subsample.whitening),
            slope: copy_vector(&subsample.slope),
            curvature: copy_matrix(&subsample.curvature),
        }
    }
}
