//! Checks the effects in the bank's tables against what the producers know.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::ledger::Account;
use crate::load_test::jobs::bank::BankState;
use crate::load_test::jobs::transfers::{ACCOUNTS, FIRST_RECEIPT, FIRST_TICK, Part, Transfer};

/// The transfers whose outcome the producers know. An order that ended in an error is in neither of the first two lists, and
/// may have committed.
#[derive(Default)]
pub struct KnownOutcomes {
    pub committed: Vec<u64>,
    pub rolled_back: Vec<u64>,
    /// For each attempt to cancel a transfer, whether it came in time. `None` if its answer was an error.
    pub cancellations: HashMap<u64, Option<bool>>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Findings {
    pub account: Account,
    pub wrong_balances: u64,
    /// Those of the transfers that succeeded.
    pub jobs_and_steps: u64,
    pub compensated: u64,
    pub firings: u64,
    pub receipts: u64,
}

/// Checks that each committed transfer took effect once or was undone as planned, and that no other did anything.
pub fn audit(state: &BankState, known: &KnownOutcomes, seed: u64, receipts: u8) -> Findings {
    let (mut findings, mut balances) = (Findings::default(), vec![0; ACCOUNTS as usize]);
    let (mut parts, mut seen) = (HashMap::<u64, u8>::new(), HashSet::new());
    for &effect in &state.effects {
        findings.account.duplicated += u64::from(!seen.insert(effect));
        findings.firings += u64::from(effect >= FIRST_TICK);
        findings.receipts += u64::from((FIRST_RECEIPT..FIRST_TICK).contains(&effect));
        if effect >= FIRST_RECEIPT {
            continue;
        }
        let (n, part) = (effect / Part::COUNT, Part::ALL[(effect % Part::COUNT) as usize]);
        *parts.entry(n).or_default() |= set_of(&[part]);
        if let Some((account, change)) = Transfer::new(n, seed).posting(part) {
            balances[account as usize] += change;
        }
    }
    let mut expected: BTreeSet<_> = state.ordered.iter().chain(&known.committed).copied().collect();
    known.rolled_back.iter().for_each(|n| _ = expected.remove(n));
    for transfer in expected.into_iter().map(|n| Transfer::new(n, seed)) {
        findings.account.lost +=
            transfer.receipts(receipts).filter(|effect| !seen.remove(effect)).count() as u64;
        let found = parts.remove(&transfer.n).unwrap_or(0);
        let allowed =
            allowed_parts(&transfer, known.cancellations.get(&transfer.n).copied().unwrap_or(Some(false)));
        match () {
            () if !allowed.contains(&found) && allowed.iter().any(|set| set & found == found) => {
                findings.account.lost += 1
            }
            () if !allowed.contains(&found) => findings.account.unexpected += 1,
            () if found & set_of(&[Part::Refund]) != 0 => findings.compensated += 1,
            () if found != 0 => findings.jobs_and_steps += transfer.size(),
            () => {}
        }
    }
    findings.account.unexpected +=
        (parts.len() + seen.iter().filter(|it| (FIRST_RECEIPT..FIRST_TICK).contains(it)).count()) as u64;
    let wrong = balances.iter().enumerate().filter(|&(id, balance)| state.balances.get(id) != Some(balance));
    Findings { wrong_balances: wrong.count() as u64, ..findings }
}

/// Each set of parts with which a transfer may end.
fn allowed_parts(transfer: &Transfer, was_cancelled: Option<bool>) -> Vec<u8> {
    use Part::*;
    let mut allowed = Vec::new();
    if was_cancelled != Some(true) {
        allowed.push(set_of(&[Debit, if transfer.is_rejected() { Refund } else { Credit }]));
    }
    if was_cancelled != Some(false) {
        allowed.push(0);
        if transfer.is_workflow() {
            allowed.extend([set_of(&[Debit, Refund]), set_of(&[Debit, Credit, Reversal, Refund])]);
        }
    }
    allowed
}

fn set_of(parts: &[Part]) -> u8 {
    parts.iter().map(|&part| 1 << part as u8).sum()
}

#[cfg(test)]
mod tests {
    use super::Part::*;
    use super::*;

    #[test]
    fn the_audit_sees_each_kind_of_violation() {
        // 1 is a rejected workflow, 5 a cancelled one, and 3 committed although its producer saw an error.
        let cancellations = [(5, Some(true))].into();
        let known = KnownOutcomes { committed: vec![1, 4, 5], rolled_back: vec![2], cancellations };
        let sound = [(1, Debit), (1, Refund), (3, Debit), (3, Credit), (4, Debit), (4, Credit)];
        let account = |effects: &[(u64, Part)], more: &[(u64, Part)]| {
            let effects =
                effects.iter().chain(more).map(|&(n, part)| n * Part::COUNT + part as u64).collect();
            let state =
                BankState { ordered: vec![1, 3, 4, 5], effects, balances: vec![0; ACCOUNTS as usize] };
            let Account { lost, duplicated, unexpected } = audit(&state, &known, 7, 0).account;
            [lost, duplicated, unexpected]
        };
        assert_eq!(account(&sound, &[]), [0, 0, 0]);
        assert_eq!(account(&sound, &[(5, Debit), (5, Refund)]), [0, 0, 0]);
        assert_eq!(account(&sound[..4], &[]), [1, 0, 0]);
        assert_eq!(account(&sound, &[(5, Debit)]), [1, 0, 0]);
        assert_eq!(account(&sound, &[(4, Credit)]), [0, 1, 0]);
        assert_eq!(account(&sound, &[(2, Debit), (1, Credit), (4, Fault)]), [0, 0, 3]);
    }

    #[test]
    fn a_receipt_that_is_missing_or_was_never_ordered_is_seen() {
        let receipts = Transfer::new(3, 7).receipts(1).chain(Transfer::new(4, 7).receipts(2));
        let effects = [15, 16].into_iter().chain(receipts).collect();
        let state = BankState { ordered: vec![3], effects, balances: vec![0; ACCOUNTS as usize] };
        let account = audit(&state, &KnownOutcomes::default(), 7, 2).account;
        assert_eq!(account, Account { lost: 1, duplicated: 0, unexpected: 2 });
    }

    #[test]
    fn a_balance_that_its_effects_do_not_explain_is_seen() {
        let state = BankState { ordered: vec![0], effects: vec![0, 1], balances: vec![0; ACCOUNTS as usize] };
        assert_eq!(audit(&state, &KnownOutcomes::default(), 7, 0).wrong_balances, 2);
    }
}
