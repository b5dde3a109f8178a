//! Tells a job that kills its process from the jobs that died beside it.
//!
//! A claim that takes over an expired lock raises the job's `crashes`, up to 2. From there only starts raise it, and
//! each is committed just before it happens. Any outcome that a handler reports sets it back to 0.
//!
//! | `crashes` | The next start |
//! |---|---|
//! | 1 | was recorded by the claim itself, so a dead instance's jobs are redone at full speed |
//! | 2 | is recorded first |
//! | 3, 4 | is recorded first, and no other suspect runs in this instance meanwhile |
//! | 5 | never happens: the job is a dead letter |

use std::collections::VecDeque;

use parking_lot::Mutex;

/// The lowest count that only a real start can have written.
const STARTED: u32 = 3;
const DEAD: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    MayStart {
        /// The crash count to commit first.
        record: Option<u32>,
        company: Company,
    },
    Condemned(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Company {
    /// Not a suspect.
    Any,
    /// A suspect that may run beside others like it.
    Shared,
    Alone,
}

pub(super) const OUTCOME_UNKNOWN: &str =
    "outcome unknown: the job was cut off after it had started, and its type runs at most once";
const KEEPS_CRASHING: &str = "the job crashed: its process or its connection died each time it was started, \
    twice with no other suspect running";

pub(super) fn standing(crashes: u32, at_most_once: bool) -> Standing {
    let company = match crashes {
        0 => Company::Any,
        1..STARTED => Company::Shared,
        _ => Company::Alone,
    };
    match crashes {
        STARTED.. if at_most_once => Standing::Condemned(OUTCOME_UNKNOWN),
        _ if at_most_once => Standing::MayStart { record: Some(STARTED), company },
        DEAD.. => Standing::Condemned(KEEPS_CRASHING),
        0 | 1 => Standing::MayStart { record: None, company },
        _ => Standing::MayStart { record: Some(crashes + 1), company },
    }
}

/// Keeps a suspect that must run alone apart from the others. One that has to wait holds no worker.
pub(super) struct Quarantine<T>(Mutex<Ward<T>>);

struct Ward<T> {
    running: usize,
    is_exclusive: bool,
    waiting: VecDeque<(Company, T)>,
}

impl<T> Default for Quarantine<T> {
    fn default() -> Self {
        Self(Mutex::new(Ward { running: 0, is_exclusive: false, waiting: VecDeque::new() }))
    }
}

impl<T> Quarantine<T> {
    /// Gives the suspect back if it may run now, and otherwise keeps it until [`Quarantine::leave`] returns it.
    pub fn enter(&self, company: Company, suspect: T) -> Option<T> {
        let mut ward = self.0.lock();
        ward.waiting.push_back((company, suspect));
        if ward.waiting.len() == 1 { ward.admit_next() } else { None }
    }

    /// Ends one suspect's stay, and returns those that have entered in its place.
    pub fn leave(&self) -> Vec<T> {
        let mut ward = self.0.lock();
        ward.running -= 1;
        std::iter::from_fn(|| ward.admit_next()).collect()
    }

    pub fn take_waiting(&self) -> Vec<T> {
        self.0.lock().waiting.drain(..).map(|(_, suspect)| suspect).collect()
    }
}

impl<T> Ward<T> {
    fn admit_next(&mut self) -> Option<T> {
        let is_alone = self.waiting.front()?.0 == Company::Alone;
        if self.running > 0 && (is_alone || self.is_exclusive) {
            return None;
        }
        self.running += 1;
        self.is_exclusive = is_alone;
        self.waiting.pop_front().map(|(_, suspect)| suspect)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The company of each start of a job that always kills its process.
    fn starts(at_most_once: bool) -> Vec<Company> {
        let (mut crashes, mut starts) = (0, Vec::new());
        while let Standing::MayStart { record, company } = standing(crashes, at_most_once) {
            crashes = record.unwrap_or(crashes + 1);
            starts.push(company);
        }
        starts
    }

    #[test]
    fn a_killer_gets_five_starts_and_the_last_two_alone() {
        assert_eq!(
            starts(false),
            [Company::Any, Company::Shared, Company::Shared, Company::Alone, Company::Alone]
        );
        assert_eq!(starts(true), [Company::Any]);
    }

    #[test]
    fn an_at_most_once_job_that_was_only_queued_still_runs() {
        assert!(matches!(standing(2, true), Standing::MayStart { record: Some(STARTED), .. }));
    }

    #[test]
    fn a_lone_suspect_waits_its_turn_and_is_not_overtaken() {
        let quarantine = Quarantine::default();
        let companies = [Company::Shared, Company::Shared, Company::Alone, Company::Shared, Company::Shared];
        let entered: Vec<_> =
            (0..).zip(companies).filter_map(|(job, company)| quarantine.enter(company, job)).collect();
        assert_eq!(entered, [0, 1]);
        assert_eq!(
            [quarantine.leave(), quarantine.leave(), quarantine.leave()],
            [vec![], vec![2], vec![3, 4]]
        );
    }
}
