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

/// Keeps a suspect that must run alone apart from the others.
#[derive(Default)]
pub(super) struct Quarantine(Mutex<Ward>);

#[derive(Default)]
struct Ward {
    running: usize,
    is_exclusive: bool,
}

impl Quarantine {
    /// Whether the suspect may run now. If so, [`Quarantine::leave`] must follow.
    pub fn enter(&self, company: Company) -> bool {
        let mut ward = self.0.lock();
        if ward.running > 0 && (company == Company::Alone || ward.is_exclusive) {
            return false;
        }
        ward.running += 1;
        ward.is_exclusive = company == Company::Alone;
        true
    }

    pub fn leave(&self) {
        self.0.lock().running -= 1;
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
    fn a_lone_suspect_shares_the_ward_with_no_other() {
        let quarantine = Quarantine::default();
        let enter = |companies: [Company; 3]| companies.map(|company| quarantine.enter(company));
        assert_eq!(enter([Company::Shared, Company::Alone, Company::Shared]), [true, false, true]);
        (0..2).for_each(|_| quarantine.leave());
        assert_eq!(enter([Company::Alone, Company::Alone, Company::Shared]), [true, false, false]);
    }
}
