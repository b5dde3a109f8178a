//! The transitions that the owner of a lock causes.

use super::{Answer, Step};
use crate::job::{FiringPlan, Placement, Series};
use crate::model::{Effect, Flags, JobState, LockChange, Refusal, RunOutcome, State, Write, state_of_series};

impl Step<'_> {
    pub(super) fn write(&mut self, write: &Write) -> Answer {
        match write {
            Write::Renew(lock_time) => self.next.change.lock = LockChange::Extend(*lock_time),
            Write::Start { .. } if self.row.is_cancelled() => {
                return Err(Refusal::WrongState(JobState::Cancelled));
            }
            Write::Start { crashes } => {
                self.next.change.crashes = Some(*crashes);
                // Any flag keeps a job off the fast paths, so only a job that may be replaced gets this one.
                self.flags.set(Flags::STARTED, self.flags.contains(Flags::RECORDS_START));
            }
            Write::End(outcome, plan) => {
                self.next.change.crashes = Some(self.crashes_after(outcome));
                match plan {
                    _ if self.row.is_cancelled() => self.cancel(),
                    Some(plan) if !outcome.is_release() => self.end_firing(outcome, plan),
                    _ => self.end_run(outcome),
                }
            }
        }
        Ok(())
    }

    /// A handler that reports an outcome has not crashed its instance, so the count starts again.
    fn crashes_after(&self, outcome: &RunOutcome) -> u32 {
        match *outcome {
            RunOutcome::Released { crashes } | RunOutcome::ConnectionLost { crashes } => crashes,
            RunOutcome::Deferred(_) => self.row.crashes,
            _ => 0,
        }
    }

    fn end_run(&mut self, outcome: &RunOutcome) {
        let row = self.row;
        let is_strict = row.is_linked(|links| links.is_strict);
        self.next.change.attempts = outcome.failure().map(|failure| failure.attempt);
        match outcome {
            RunOutcome::Finished => self.finish(),
            RunOutcome::Dead(failure) => self.die((**failure).clone(), is_strict),
            RunOutcome::Released { .. } | RunOutcome::ConnectionLost { .. } => self.end_lock(),
            // An edit has disabled the series under this lock, and a delay must not make it runnable again.
            _ if !State::RUNNABLE.contains(&row.state) => self.end_lock(),
            RunOutcome::Retry(_, delay) | RunOutcome::Snoozed(delay) | RunOutcome::Deferred(delay) => {
                let due_at = Some(row.now + *delay);
                self.next.change.failure = outcome.failure().cloned();
                match outcome {
                    _ if row.is_schedulers => self.move_to(State::Service, due_at),
                    RunOutcome::Retry(..) | RunOutcome::Snoozed(_) if row.has_key && !is_strict => {
                        self.wait_for_key(due_at);
                    }
                    _ => self.move_to(State::Timer, due_at),
                }
            }
        }
    }

    /// Moves a timer or a task on from one firing. A firing that is out of attempts becomes a dead letter of its own,
    /// and the series goes on. The last firing of a timer ends as a plain job does.
    fn end_firing(&mut self, outcome: &RunOutcome, plan: &FiringPlan) {
        let row = self.row;
        // A later release has rewritten the series during the firing. The row is only unlocked, for that one to move on.
        let Some(mut series) = self.stored_series() else { return self.end_lock() };
        let attempts = row.attempts.max(plan.attempts);
        let placement = outcome.conclude(&mut series, plan, attempts, row.now);
        self.next.change.series = Some(series.to_json());
        self.next.change.failure = outcome.failure().cloned();
        match (placement, outcome) {
            (Placement::Over, RunOutcome::Dead(_)) => self.end_run(outcome),
            (Placement::Over, _) => self.finish(),
            (Placement::Retry(delay), _) => {
                self.next.change.attempts = Some(outcome.attempts_after(attempts));
                self.move_to(State::Service, Some(row.now + delay));
            }
            _ => {
                let (state, due_at) = state_of_series(&series);
                self.move_to(state, Some(due_at));
                (self.next.change.attempts, self.next.change.crashes) =
                    (Some(series.failed_attempts()), Some(0));
                if let RunOutcome::Dead(failure) = outcome {
                    self.add(Effect::CopyDeadFiring(failure.attempt));
                }
                let has_errors = row.has_errors || outcome.failure().is_some();
                self.add_if(has_errors && !series.has_pending_retry(), Effect::ClearErrors);
            }
        }
    }

    pub(super) fn stored_series(&self) -> Option<Series> {
        Series::from_json(self.row.series.as_ref()?).ok()
    }
}
