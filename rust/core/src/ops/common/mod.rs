//! What several operators share.

mod buffers;
mod checkpoints;
mod masks;
mod slots;
mod spans;
mod sums;

pub(crate) use buffers::{PerTile, Tile, TileBuffer};
pub use checkpoints::Checkpoints;
pub use masks::SequenceMasks;
pub(crate) use masks::{Run, clear_masked};
pub(crate) use slots::{Sequence, Slots};
pub(crate) use spans::{Span, Window};
pub(crate) use sums::GradientSums;
