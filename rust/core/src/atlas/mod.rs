//! Least squares of activations on a nuisance design, in `f64`.
//!
//! [`accumulate()`] reads the activations once and keeps only their [`Moments`], [`regress()`]
//! turns moments into coefficients, and [`apply`] subtracts or restores the prediction. Token
//! effects add [`GroupSums`] to the first step, and take [`regress_jointly`] for the second.

mod accumulate;
mod aligned;
mod design;
mod effects;
mod groups;
mod histogram;
mod moments;
mod norms;
mod order;
mod predictor;
mod regress;
mod residual;
mod solve;
mod summary;

pub use accumulate::accumulate;
pub use design::{Dense, Design, Index, Powers, Waves};
pub use effects::{Effects, JointFit, regress_jointly};
pub use faer::{Mat, MatRef};
pub use groups::{GroupSums, Grouping, Sums};
pub use histogram::Histogram;
pub use moments::{Mean, Moments};
pub use norms::norms;
pub use order::distinct;
pub use predictor::Predictor;
pub use regress::{Model, Regression, regress, residual_squares};
pub use residual::{Lookup, Mode, Prediction, apply};
pub use solve::{Factorization, solve_symmetric};
pub use summary::{extent, spread};
