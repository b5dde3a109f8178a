//! Tells a job that kills its process from the jobs that died beside it.
//!
//! A claim that takes over an expired lock raises the job's `crashes`, up to 2. From there only starts raise it, and
//! each is committed just before it happens. Any outcome that a handler reports sets it back to 0.
//!
//! | `crashes` | The next start |
//! |---|---|
//! | 1 | was recorded by the claim itself, so a dead instance's jobs are redone at full speed |
//! | 2 | is recorded first, and runs in a small group, so that another crash clears the suspects outside it |
//! | 3, 4 | is recorded first, and no other suspect runs in this instance meanwhile |
//! | 5 | never happens: the job is a dead letter |

use std::collections::HashSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::job::JobId;
use crate::model::Flags;

/// The lowest count that only a real start can have written.
const STARTED: u32 = 3;
const DEAD: u32 = 5;
/// A pause this long between suspects means that the next ones come from another crash.
const FORGET_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StartRule {
    MayStart {
        /// The crash count to commit first.
        record: Option<u32>,
        isolation: Isolation,
    },
    GiveUp(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Isolation {
    /// Not a suspect.
    Any,
    /// A suspect that may run beside others like it.
    Shared,
    /// A suspect that may run beside a few others.
    Group,
    Alone,
}

pub(crate) const OUTCOME_UNKNOWN: &str =
    "outcome unknown: the job was cut off after it had started, and its type runs at most once";
const KEEPS_CRASHING: &str = "the job crashed: its process or its connection died each time it was started, \
    twice with no other suspect running";

pub(crate) fn start_rule(crashes: u32, at_most_once: bool) -> StartRule {
    let isolation = match crashes {
        0 => Isolation::Any,
        1 => Isolation::Shared,
        2 => Isolation::Group,
        _ => Isolation::Alone,
    };
    match crashes {
        STARTED.. if at_most_once => StartRule::GiveUp(OUTCOME_UNKNOWN),
        _ if at_most_once => StartRule::MayStart { record: Some(STARTED), isolation },
        DEAD.. => StartRule::GiveUp(KEEPS_CRASHING),
        0 | 1 => StartRule::MayStart { record: None, isolation },
        _ => StartRule::MayStart { record: Some(crashes + 1), isolation },
    }
}

/// The count of crashes to commit before a job starts, given what its [`StartRule`] records. `None` if nothing need be.
pub(crate) fn start_to_record(record: Option<u32>, flags: Flags, crashes: u32) -> Option<u32> {
    record.or(flags.contains(Flags::RECORDS_START).then_some(crashes))
}

/// Keeps a suspect that must run alone apart from the others.
#[derive(Default)]
pub(crate) struct Quarantine(Mutex<RunningSuspects>);

#[derive(Default)]
struct RunningSuspects {
    running: usize,
    is_exclusive: bool,
    /// The suspects that have asked for a place in a group lately, and when the last one asked.
    grouped: HashSet<JobId>,
    asked_at: Option<Instant>,
}

impl Quarantine {
    /// Whether the suspect may run now. If so, [`Quarantine::leave`] must follow.
    ///
    /// A group has the square root of the number of suspects. The groups run one after another, and then the members of
    /// the killer's group run one at a time, so that size makes the fewest rounds.
    pub fn enter(&self, id: JobId, isolation: Isolation, now: Instant) -> bool {
        let mut suspects = self.0.lock();
        if isolation == Isolation::Group {
            if suspects.asked_at.replace(now).is_some_and(|last| now > last + FORGET_AFTER) {
                suspects.grouped = HashSet::new();
            }
            suspects.grouped.insert(id);
        }
        let is_group_full =
            isolation == Isolation::Group && suspects.running.pow(2) >= suspects.grouped.len();
        if suspects.running > 0 && (isolation == Isolation::Alone || suspects.is_exclusive || is_group_full) {
            return false;
        }
        suspects.running += 1;
        suspects.is_exclusive = isolation == Isolation::Alone;
        true
    }

    /// How many suspects have asked for a place in a group lately.
    pub fn suspects(&self) -> usize {
        self.0.lock().grouped.len()
    }

    pub fn leave(&self) {
        self.0.lock().running -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The isolation of each start of a job that always kills its process.
    fn starts(at_most_once: bool) -> Vec<Isolation> {
        let (mut crashes, mut starts) = (0, Vec::new());
        while let StartRule::MayStart { record, isolation } = start_rule(crashes, at_most_once) {
            crashes = record.unwrap_or(crashes + 1);
            starts.push(isolation);
        }
        starts
    }

    #[test]
    fn a_killer_gets_five_starts_and_the_last_two_alone() {
        assert_eq!(
            starts(false),
            [Isolation::Any, Isolation::Shared, Isolation::Group, Isolation::Alone, Isolation::Alone]
        );
        assert_eq!(starts(true), [Isolation::Any]);
    }

    #[test]
    fn an_at_most_once_job_that_was_only_queued_still_runs() {
        assert!(matches!(start_rule(2, true), StartRule::MayStart { record: Some(STARTED), .. }));
    }

    #[test]
    fn a_lone_suspect_runs_beside_no_other() {
        let quarantine = Quarantine::default();
        let enter = |isolations: [Isolation; 3]| {
            isolations.map(|isolation| quarantine.enter(JobId::generate(), isolation, Instant::now()))
        };
        assert_eq!(enter([Isolation::Shared, Isolation::Alone, Isolation::Shared]), [true, false, true]);
        (0..2).for_each(|_| quarantine.leave());
        assert_eq!(enter([Isolation::Alone, Isolation::Alone, Isolation::Shared]), [true, false, false]);
    }
}
