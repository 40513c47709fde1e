//! The assignment of rows to groups, and rows sorted by group.

use std::ops::Range;

use crate::atlas::design::Design;
use crate::atlas::order::sorted_by;

#[derive(Clone, Copy)]
pub struct Grouping<'a> {
    /// The columns to sum.
    pub design: &'a Design<'a>,
    /// The group of each row of `x`. A negative group leaves the row out.
    pub groups: &'a [i64],
}

/// Some rows, in order of group.
pub struct Sorted<'a> {
    pub(super) by: Grouping<'a>,
    pub(super) rows: Vec<usize>,
    /// Each group, and its range of `rows`.
    pub(super) spans: Vec<(usize, Range<usize>)>,
}

impl<'a> Sorted<'a> {
    pub fn new(by: Grouping<'a>, rows: &[usize]) -> Self {
        let rows = sorted_by(rows, |row| by.groups[row]);
        let (mut spans, mut start) = (Vec::new(), 0);
        while let Some(&first) = rows.get(start) {
            // Most groups are short and a few are very long, so a galloping search finds the end.
            let is_same = |&row: &usize| by.groups[row] == by.groups[first];
            let mut reach = 1;
            while rows.get(start + reach).is_some_and(is_same) {
                reach *= 2;
            }
            let end = start + rows[start..rows.len().min(start + reach)].partition_point(is_same);
            spans.extend(usize::try_from(by.groups[first]).ok().map(|group| (group, start..end)));
            start = end;
        }
        Sorted { by, rows, spans }
    }
}
