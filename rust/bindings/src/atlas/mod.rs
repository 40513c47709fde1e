//! The atlas: designs, moments, solves and residuals.

mod accumulation;
mod convert;
mod design;
mod effects;
mod groups;
mod moments;
mod outliers;
mod predictor;
mod solve;
mod summary;

pub use accumulation::{accumulate, accumulate_for_fit};
pub use design::design_matrix;
pub use effects::{JointFit, regress_jointly};
pub use groups::GroupSums;
pub use moments::Moments;
pub use outliers::{Histogram, norms};
pub use predictor::Predictor;
pub use solve::solve_symmetric;
pub use summary::{distinct, extent, spread};
