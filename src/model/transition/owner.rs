//! The transitions that the owner of a lock causes.

use super::{Answer, Draft};
use crate::job::{FiringPlan, Placement, Series};
use crate::model::{Effect, Flags, JobState, LockChange, Refusal, RunOutcome, State, Write, state_of_series};

impl Draft<'_> {
    pub(super) fn write(&mut self, write: &Write) -> Answer {
        match write {
            Write::Renew(lock_time) => self.next.change.lock = LockChange::Extend(*lock_time),
            Write::Start { .. } if self.row.is_cancelled() && !self.row.has_history() => {
                return Err(Refusal::WrongState(JobState::Cancelled));
            }
            Write::Start { crashes } => {
                self.next.change.crashes = Some(*crashes);
                // Any flag keeps a job off the fast paths, so only a job that may be replaced gets this one.
                self.flags.set(Flags::STARTED, self.flags.contains(Flags::RECORDS_START));
            }
            Write::Progress(json) => self.next.change.progress = Some(json.clone()),
            Write::Checkpoint(checkpoint) => self.checkpoint(checkpoint)?,
            Write::End(outcome, plan) => {
                self.flags -= Flags::PARKED | Flags::NOTIFIED;
                self.next.change.crashes = Some(self.crashes_after(outcome));
                match plan {
                    _ if self.row.is_cancelled() => self.end_cancelled_run(outcome),
                    Some(plan) if !outcome.is_release() => self.end_firing(outcome, plan),
                    _ => self.end_run(outcome),
                }
            }
        }
        Ok(())
    }

    /// A handler that reports an outcome has not crashed its instance, so the count starts again.
    ///
    /// An owner counts from its claim. A checkpoint may have cleared the count since, even one whose answer was lost, and
    /// only the row shows that. Bringing the old count back would make a dead letter of a workflow that is getting on.
    fn crashes_after(&self, outcome: &RunOutcome) -> u32 {
        match *outcome {
            RunOutcome::Released { crashes } => crashes.min(self.row.crashes),
            RunOutcome::ConnectionLost { crashes } => crashes.min(self.row.crashes + 1),
            RunOutcome::Deferred(_) => self.row.crashes,
            _ => 0,
        }
    }

    /// A cancelled job ends with its lock, whatever its handler reports. A workflow ends only once it has compensated.
    fn end_cancelled_run(&mut self, outcome: &RunOutcome) {
        match outcome {
            _ if !self.row.has_history() => self.cancel(),
            RunOutcome::Compensated(_) => self.cancel(),
            // Its owner had not heard of the cancellation.
            RunOutcome::Finished(_) | RunOutcome::Afresh(_) | RunOutcome::Snoozed(_) => self.run_again(),
            _ => self.end_run(outcome),
        }
    }

    fn end_run(&mut self, outcome: &RunOutcome) {
        let row = self.row;
        self.next.change.attempts = outcome.failure().map(|failure| failure.attempt);
        match outcome {
            RunOutcome::Finished(value) => self.finish(value.as_ref()),
            RunOutcome::Dead(failure) | RunOutcome::Compensated(Some(failure)) => {
                self.die((**failure).clone(), row.is_linked(|links| links.is_strict));
            }
            RunOutcome::Compensated(None) => self.cancel(),
            RunOutcome::Released { .. } | RunOutcome::ConnectionLost { .. } => self.end_lock(),
            // An edit has disabled the series under this lock, and a delay must not make it runnable again.
            _ if !State::RUNNABLE.contains(&row.state) => self.end_lock(),
            RunOutcome::Deferred(delay) => {
                let state = if row.is_schedulers { State::Service } else { State::Timer };
                self.move_to(state, Some(row.now + *delay));
            }
            RunOutcome::Retry(_, delay) | RunOutcome::Snoozed(delay) => {
                self.next.change.failure = outcome.failure().cloned();
                self.postpone(row.now + *delay);
            }
            RunOutcome::Parked(until) => self.park(*until),
            RunOutcome::Afresh(_) => self.start_afresh(),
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
            (Placement::Over, RunOutcome::Dead(_)) => {
                self.end_run(outcome);
                self.add(Effect::NoteDeadFiring);
            }
            (Placement::Over, _) => self.finish(None),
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
