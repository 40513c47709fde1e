//! What several operators share.

pub(crate) mod slots;
