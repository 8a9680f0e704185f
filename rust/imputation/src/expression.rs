//! Row-wise expressions in postfix order: design columns, derived columns, conditions and bounds.

use std::ops::Deref;

use epiknot_numerics::{Error, Result};

/// Rows are evaluated in blocks, so that the stack stays in the cache.
const BLOCK_SIZE: usize = 1024;

enum Instruction {
    Column(usize),
    Constant(f64),
    Unary(fn(f64) -> f64),
    Binary(fn(f64, f64) -> f64),
    Indicator(Vec<f64>),
    NaturalSpline([f64; 3]),
    Select,
}

impl Instruction {
    fn parse(name: &str, parameters: &[f64], column_count: usize) -> Option<Self> {
        let is_increasing = parameters.is_sorted_by(|a, b| a < b);
        Some(match (name, parameters) {
            ("column", &[index]) if (0.0..column_count as f64).contains(&index) => {
                Self::Column(index as usize)
            }
            ("constant", &[value]) => Self::Constant(value),
            ("add", []) => Self::Binary(|a, b| a + b),
            ("subtract", []) => Self::Binary(|a, b| a - b),
            ("multiply", []) => Self::Binary(|a, b| a * b),
            ("divide", []) => Self::Binary(|a, b| a / b),
            ("power", []) => Self::Binary(f64::powf),
            ("minimum", []) => Self::Binary(f64::min),
            ("maximum", []) => Self::Binary(f64::max),
            ("equal", []) => Self::Binary(|a, b| f64::from(a == b)),
            ("not_equal", []) => Self::Binary(|a, b| f64::from(a != b)),
            ("less", []) => Self::Binary(|a, b| f64::from(a < b)),
            ("less_equal", []) => Self::Binary(|a, b| f64::from(a <= b)),
            ("greater", []) => Self::Binary(|a, b| f64::from(a > b)),
            ("greater_equal", []) => Self::Binary(|a, b| f64::from(a >= b)),
            ("and", []) => Self::Binary(|a, b| f64::from(a != 0.0 && b != 0.0)),
            ("or", []) => Self::Binary(|a, b| f64::from(a != 0.0 || b != 0.0)),
            ("negate", []) => Self::Unary(|x| -x),
            ("not", []) => Self::Unary(|x| f64::from(x == 0.0)),
            ("abs", []) => Self::Unary(f64::abs),
            ("log", []) => Self::Unary(f64::ln),
            ("log1p", []) => Self::Unary(f64::ln_1p),
            ("exp", []) => Self::Unary(f64::exp),
            ("sqrt", []) => Self::Unary(f64::sqrt),
            ("floor", []) => Self::Unary(f64::floor),
            ("indicator", levels) => Self::Indicator(levels.to_vec()),
            ("natural_spline", &[a, b, c]) if is_increasing => Self::NaturalSpline([a, b, c]),
            ("select", []) => Self::Select,
            _ => return None,
        })
    }

    fn count_operands(&self) -> usize {
        match self {
            Self::Column(_) | Self::Constant(_) => 0,
            Self::Binary(_) => 2,
            Self::Select => 3,
            _ => 1,
        }
    }
}

/// A validated expression. Its value is NaN wherever an operand that it uses is NaN.
pub struct Program(Vec<Instruction>);

impl Program {
    pub fn parse(source: &[(String, Vec<f64>)], column_count: usize) -> Result<Self> {
        let (mut instructions, mut depth) = (Vec::new(), 0);
        for (name, parameters) in source {
            let instruction = Instruction::parse(name, parameters, column_count)
                .filter(|instruction| instruction.count_operands() <= depth)
                .ok_or_else(|| Error::Data(format!("The instruction {name} {parameters:?} is invalid.")))?;
            depth = depth + 1 - instruction.count_operands();
            instructions.push(instruction);
        }
        if depth != 1 {
            return Err(Error::Data(format!("An expression must have one value, but has {depth}.")));
        }
        Ok(Self(instructions))
    }

    /// The indices of the columns that the expression reads.
    pub fn list_inputs(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|instruction| match instruction {
            Instruction::Column(index) => Some(*index),
            _ => None,
        })
    }

    /// Whether the expression reads a column whose flag is set.
    pub fn reads_any(&self, column_flags: &[bool]) -> bool {
        self.list_inputs().any(|column| column_flags[column])
    }

    /// Returns one value for each of `rows`.
    pub fn evaluate(&self, columns: &[impl Deref<Target = [f64]>], rows: &[u32]) -> Vec<f64> {
        let mut values = Vec::with_capacity(rows.len());
        let mut stack: Vec<Vec<f64>> = Vec::new();
        for block in rows.chunks(BLOCK_SIZE) {
            for instruction in &self.0 {
                let mut top = match instruction {
                    Instruction::Column(index) => gather(&columns[*index], block),
                    Instruction::Constant(value) => vec![*value; block.len()],
                    _ => pop_operand(&mut stack),
                };
                match instruction {
                    Instruction::Column(_) | Instruction::Constant(_) => {}
                    Instruction::Unary(function) => map_present(&mut top, function),
                    Instruction::Binary(function) => {
                        let left = pop_operand(&mut stack);
                        for (b, a) in top.iter_mut().zip(left) {
                            *b = if a.is_nan() || b.is_nan() { f64::NAN } else { function(a, *b) };
                        }
                    }
                    Instruction::Indicator(levels) => match levels[..] {
                        [level] => map_present(&mut top, |x| f64::from(x == level)),
                        _ => map_present(&mut top, |x| f64::from(levels.contains(&x))),
                    },
                    Instruction::NaturalSpline(knots) => {
                        map_present(&mut top, |x| evaluate_natural_spline(x, *knots));
                    }
                    Instruction::Select => {
                        let (if_true, conditions) = (pop_operand(&mut stack), pop_operand(&mut stack));
                        for ((value, chosen), condition) in top.iter_mut().zip(if_true).zip(conditions) {
                            if condition != 0.0 {
                                *value = if condition.is_nan() { f64::NAN } else { chosen };
                            }
                        }
                    }
                }
                stack.push(top);
            }
            values.extend(pop_operand(&mut stack));
        }
        values
    }
}

fn pop_operand(stack: &mut Vec<Vec<f64>>) -> Vec<f64> {
    stack.pop().expect("parse checks the stack depth")
}

pub(crate) fn gather(values: &[f64], rows: &[u32]) -> Vec<f64> {
    rows.iter().map(|&row| values[row as usize]).collect()
}

pub(crate) fn scatter(destination: &mut [f64], rows: &[u32], values: &[f64]) {
    for (&row, &value) in rows.iter().zip(values) {
        destination[row as usize] = value;
    }
}

fn map_present(values: &mut [f64], function: impl Fn(f64) -> f64) {
    for value in values {
        *value = if value.is_nan() { f64::NAN } else { function(*value) };
    }
}

/// The cubic spline that is 0 below the first knot, and linear with slope 1 above the last.
pub(crate) fn evaluate_natural_spline(x: f64, [first, middle, last]: [f64; 3]) -> f64 {
    let cube = |knot: f64| (x.min(last) - knot).max(0.0).powi(3);
    let curve = cube(first) / (last - first) - cube(middle) / (last - middle);
    curve / (3.0 * (middle - first)) + (x - last).max(0.0)
}
