//! Accounts for every job by its identity, because a total can hide one loss behind one duplicate.

use std::collections::HashMap;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Account {
    /// Jobs that should have run and did not.
    pub lost: u64,
    /// Runs of a job after its first.
    pub duplicated: u64,
    /// Jobs that ran and should not have.
    pub unexpected: u64,
}

/// Records which jobs ran. It keeps one bit for each job, so that a long test needs little memory.
#[derive(Default)]
pub struct Ledger {
    seen: HashMap<u64, u64>,
    pub runs: u64,
}

impl Ledger {
    pub fn see(&mut self, jobs: impl IntoIterator<Item = u64>) {
        for job in jobs {
            *self.seen.entry(job / 64).or_default() |= 1 << (job % 64);
            self.runs += 1;
        }
    }

    pub fn account(&self, expected: impl IntoIterator<Item = u64>) -> Account {
        let distinct: u64 = self.seen.values().map(|bits| u64::from(bits.count_ones())).sum();
        let mut account = Account { lost: 0, duplicated: self.runs - distinct, unexpected: distinct };
        for job in expected {
            match self.seen.get(&(job / 64)).is_some_and(|bits| bits >> (job % 64) & 1 == 1) {
                true => account.unexpected -= 1,
                false => account.lost += 1,
            }
        }
        account
    }
}

pub fn account(expected: impl IntoIterator<Item = u64>, seen: &[u64]) -> Account {
    let mut ledger = Ledger::default();
    ledger.see(seen.iter().copied());
    ledger.account(expected)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_does_not_hide_a_loss() {
        assert_eq!(account(0..3, &[2, 0, 1]), Account::default());
        assert_eq!(account(0..4, &[0, 1, 1, 65]), Account { lost: 2, duplicated: 1, unexpected: 1 });
    }
}
