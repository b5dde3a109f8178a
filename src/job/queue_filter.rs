//! Which queues an instance takes jobs from.

use std::collections::HashSet;
use std::sync::Arc;

use serde::{Serialize, Serializer};

use super::QueueName;

const WILDCARD: char = '*';

/// A set of queues, given by names and by patterns in which `*` stands for any text. The default is every queue.
///
/// It is serialised as its [entries](Self::entries), which is the form that the instances table holds.
#[derive(Clone, Debug, Default)]
pub(crate) struct QueueFilter(Option<Arc<Selection>>);

#[derive(Debug)]
struct Selection {
    entries: Arc<[QueueName]>,
    names: HashSet<QueueName>,
    patterns: Vec<QueueName>,
}

impl QueueFilter {
    /// The queues that have one of these names or match one of these patterns.
    pub fn new(entries: Vec<QueueName>) -> Self {
        if entries.iter().any(|entry| entry.as_str().chars().all(|c| c == WILDCARD)) {
            return Self::default();
        }
        let patterns = entries.iter().filter(|entry| entry.as_str().contains(WILDCARD)).cloned().collect();
        Self::select(entries, patterns)
    }

    /// The queues that have one of these names, in which `*` is an ordinary character.
    pub fn exactly(names: Vec<QueueName>) -> Self {
        Self::select(names, Vec::new())
    }

    fn select(entries: Vec<QueueName>, patterns: Vec<QueueName>) -> Self {
        let names = entries.iter().cloned().collect();
        Self(Some(Arc::new(Selection { entries: entries.into(), names, patterns })))
    }

    /// Whether the queue is in the set. The cost grows with the number of patterns, but not with that of names.
    pub fn matches(&self, queue: &QueueName) -> bool {
        self.0.as_ref().is_none_or(|selection| {
            selection.names.contains(queue)
                || selection.patterns.iter().any(|pattern| matches_pattern(pattern.as_str(), queue.as_str()))
        })
    }

    /// The names and patterns in the order given, or `None` for every queue.
    pub fn entries(&self) -> Option<Arc<[QueueName]>> {
        self.0.as_ref().map(|selection| selection.entries.clone())
    }
}

impl Serialize for QueueFilter {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.entries().as_deref().serialize(serializer)
    }
}

/// Each piece between two wildcards is matched at its first occurrence. That leaves the most text for the later
/// pieces, so no backtracking is needed.
fn matches_pattern(pattern: &str, name: &str) -> bool {
    let mut pieces = pattern.split(WILDCARD);
    let (first, last) = (pieces.next().unwrap_or_default(), pieces.next_back().unwrap_or_default());
    name.strip_prefix(first)
        .and_then(|rest| rest.strip_suffix(last))
        .and_then(|middle| pieces.try_fold(middle, |rest, piece| Some(rest.split_once(piece)?.1)))
        .is_some()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn names(list: &str) -> Vec<QueueName> {
        list.split(',').map(|name| name.parse().unwrap()).collect()
    }

    fn matches_by_backtracking(pattern: &[u8], name: &[u8]) -> bool {
        match pattern {
            [] => name.is_empty(),
            [b'*', rest @ ..] => (0..=name.len()).any(|skip| matches_by_backtracking(rest, &name[skip..])),
            [first, rest @ ..] => name.first() == Some(first) && matches_by_backtracking(rest, &name[1..]),
        }
    }

    #[test]
    fn it_is_stored_as_a_list_or_as_null_for_every_queue() {
        let stored = |list| serde_json::to_string(&QueueFilter::new(names(list))).unwrap();
        assert_eq!([stored("mail,bureau-*"), stored("mail,*")], [r#"["mail","bureau-*"]"#, "null"]);
    }

    #[test]
    fn exact_names_have_no_wildcard() {
        let filter = QueueFilter::exactly(names("a*"));
        assert_eq!(names("a*,ab").iter().map(|name| filter.matches(name)).collect::<Vec<_>>(), [true, false]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]

        #[test]
        fn matching_agrees_with_backtracking(list in "[aé*]{1,5}(,[aé*]{1,5})?", name in "[aé]{1,6}") {
            let expected = list.split(',').any(|entry| matches_by_backtracking(entry.as_bytes(), name.as_bytes()));
            prop_assert_eq!(QueueFilter::new(names(&list)).matches(&name.parse().unwrap()), expected);
        }
    }
}
