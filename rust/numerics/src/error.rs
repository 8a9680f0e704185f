//! Why a kernel gave no result.

use std::fmt;

/// Messages reach the user as they are, so each names the cause and the remedy.
#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    /// The caller asked the kernel to stop.
    Interrupted,
    /// The data cannot support the model.
    Data(String),
    /// An iteration failed to reach an answer.
    Convergence(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Interrupted => formatter.write_str("interrupted"),
            Self::Data(message) | Self::Convergence(message) => formatter.write_str(message),
        }
    }
}

impl std::error::Error for Error {}
