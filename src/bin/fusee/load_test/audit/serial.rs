//! Checks the order of runs: jobs with the same exclusive key must not overlap, and a join must follow its members.

use std::collections::HashMap;

use crate::load_test::jobs::shape::Span;

/// Job `n` has the key `n % KEYS`.
pub const KEYS: u64 = 1000;

/// How many jobs started before the one ahead of them had ended.
pub fn out_of_turn(spans: &[Span]) -> u64 {
    let ends: HashMap<_, _> = spans.iter().map(|span| (span.n + KEYS, span.end)).collect();
    spans.iter().filter(|span| ends.get(&span.n).is_some_and(|&end| span.start < end)).count() as u64
}

/// How many other jobs had not ended when the join started.
pub fn ended_after_start_of(join: u64, spans: &[Span]) -> u64 {
    let start = spans.iter().find(|span| span.n == join).map_or(u64::MAX, |span| span.start);
    spans.iter().filter(|span| span.n != join && span.end > start).count() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overlap_and_a_swap_both_show() {
        let after_the_first =
            |n, start| out_of_turn(&[Span { n: 0, start: 10, end: 20 }, Span { n, start, end: start + 2 }]);
        assert_eq!(
            [(KEYS, 20), (1, 15), (KEYS, 15), (KEYS, 0)].map(|(n, at)| after_the_first(n, at)),
            [0, 0, 1, 1]
        );
    }
}
