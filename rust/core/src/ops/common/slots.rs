//! Maps each sequence of a decoding step to its slot: its row in a pool of states.

use std::collections::HashSet;

use crate::runtime::error::{Error, Result};
use crate::runtime::pool::Workers;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sequence {
    /// The sequence's index in the batch.
    pub index: usize,
    /// The sequence's row in the pool, or `None` if the sequence is padding.
    pub slot: Option<usize>,
    /// Whether the sequence stores its new state in its slot.
    pub writes: bool,
}

/// Sequences that share a slot all start from the slot's old state, and only the last of those
/// sequences writes the new state. So the sequences that write nothing run first, in a pass of
/// their own.
pub struct Slots {
    passes: [Vec<Sequence>; 2],
}

impl Slots {
    /// `indices` gives each sequence's slot, or a negative number for padding. Without `indices`,
    /// sequence `i` has slot `i`. Errors refer to `indices` as `name`.
    pub fn new(name: &str, indices: Option<&[i64]>, batch: usize, slots: usize) -> Result<Self> {
        let Some(indices) = indices else {
            if slots != batch {
                let message =
                    format!("without {name}, a batch of {batch} cannot use {slots} states");
                return Err(Error::Invalid(message));
            }
            let all = (0..batch).map(|index| Sequence { index, slot: Some(index), writes: true });
            return Ok(Slots { passes: [Vec::new(), all.collect()] });
        };
        if let Some(last) = indices.iter().max().filter(|&&last| last >= slots as i64) {
            let message = format!("{name} reaches {last}, but there are {slots} states");
            return Err(Error::Invalid(message));
        }
        let (mut passes, mut taken) = ([Vec::new(), Vec::new()], HashSet::new());
        for index in (0..batch).rev() {
            let slot = usize::try_from(indices[index]).ok();
            let writes = slot.is_some_and(|slot| taken.insert(slot));
            passes[usize::from(writes)].push(Sequence { index, slot, writes });
        }
        Ok(Slots { passes })
    }

    /// Runs `task` for each pair of a sequence and a part. `work` is the element operations of one
    /// sequence.
    pub fn for_each<P: Sync>(
        &self,
        workers: &Workers,
        parts: &[P],
        work: usize,
        task: impl Fn(Sequence, &P) + Sync,
    ) -> Result<()> {
        self.passes.iter().try_for_each(|pass| {
            workers.for_each(pass.len() * parts.len(), work.saturating_mul(pass.len()), |i, _| {
                task(pass[i / parts.len()], &parts[i % parts.len()]);
                Ok(())
            })
        })
    }
}
