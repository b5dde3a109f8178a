//! Accounts for every job by its identity, because a total can hide one loss behind one duplicate.

use std::collections::HashMap;

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Account {
    /// Expected, and never seen.
    pub lost: u64,
    /// Sightings beyond the first.
    pub duplicated: u64,
    /// Seen, and never expected.
    pub unexpected: u64,
}

pub(super) fn account(expected: impl IntoIterator<Item = u64>, seen: &[u64]) -> Account {
    let mut sightings = HashMap::<u64, u64>::with_capacity(seen.len());
    seen.iter().for_each(|&job| *sightings.entry(job).or_default() += 1);
    let duplicated = (seen.len() - sightings.len()) as u64;
    let lost = expected.into_iter().filter(|job| sightings.remove(job).is_none()).count() as u64;
    Account { lost, duplicated, unexpected: sightings.len() as u64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_does_not_hide_a_loss() {
        assert_eq!(account(0..3, &[2, 0, 1]), Account::default());
        assert_eq!(account(0..4, &[0, 1, 1, 9]), Account { lost: 2, duplicated: 1, unexpected: 1 });
    }
}
