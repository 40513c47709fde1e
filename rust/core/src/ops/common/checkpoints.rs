//! States that a forward pass saves, so that the backward pass can recompute the rest.

/// The state after every `interval` steps. Each operator's `Forward` gives the layout.
///
/// `Array` is an `Output` in the forward pass, and a `View` in the backward pass.
#[derive(Clone, Copy)]
pub struct Checkpoints<Array> {
    pub states: Array,
    pub interval: usize,
}
