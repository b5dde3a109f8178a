//! What the model expects of an operator's actions. Like the rest of the model, it must not call `transition`.

use super::expected::Expected;
use crate::job::JobId;
use crate::model::{Action, JobState, State};

impl Expected {
    /// Says whether the caller is told that the action was applied. A new due time is given in hours from now.
    pub fn act(&mut self, id: JobId, action: Action, hours: u32) -> bool {
        let (hour, later, now) = (self.hour, self.in_hours(hours), self.in_hours(0));
        let Some(job) = self.jobs.get_mut(&id) else { return false };
        let visible = job.visible(hour);
        let is_for_timers =
            matches!(action, Action::Cancel | Action::Terminate | Action::Suspend | Action::Resume);
        let has_own_calls =
            !job.is_over() && (job.spec.is_task || job.spec.firings.is_some() && !is_for_timers);
        let (was_cancelled, has_history) = (job.is_cancelled, job.flow.has_history);
        let is_too_late =
            was_cancelled && !has_history && !matches!(action, Action::Cancel | Action::Terminate);
        if has_own_calls || !action.states().contains(&visible) || is_too_late {
            return false;
        }
        match action {
            Action::SetPriority(priority) => job.spec.priority = priority,
            Action::Cancel if was_cancelled && (visible == JobState::Running || has_history) => return false,
            Action::Cancel if visible == JobState::Running || has_history => {
                job.is_cancelled = true;
                if visible == JobState::Running {
                    job.flow.is_notified |= has_history;
                } else {
                    job.take_lock_away();
                    (job.due, job.flow.is_parked) = (now, false);
                    self.place(id);
                }
                self.unique_keys.retain(|_, holder| *holder != id);
            }
            Action::Cancel | Action::Terminate => return self.cancel_at_once(id) || has_history,
            Action::Delete => self.delete(id),
            Action::Revive => return self.revive_row(id).then(|| self.reopen_steps(id)).is_some(),
            _ => {
                job.take_lock_away();
                match action {
                    Action::SetAttempts(attempts) => job.attempts = attempts,
                    Action::Suspend => job.state = State::Suspended,
                    Action::Reschedule(_) if visible == JobState::Suspended => job.due = later,
                    _ => {
                        job.due = match action {
                            Action::Resume => job.due,
                            Action::RunNow => now,
                            _ => later,
                        };
                        self.place(id);
                    }
                }
            }
        }
        true
    }

    /// False if another job has its unique key.
    pub fn revive_row(&mut self, id: JobId) -> bool {
        let (now, job) = (self.in_hours(0), self.jobs.get_mut(&id).unwrap());
        if let Some((key, _)) = job.spec.unique.as_ref().filter(|_| !job.is_cancelled)
            && *self.unique_keys.entry(key.clone()).or_insert(id) != id
        {
            return false;
        }
        job.unlock();
        job.join.iter_mut().for_each(|join| join.has_lost_member = false);
        (job.attempts, job.crashes, job.due, job.spec.firings) = (0, 0, now, None);
        self.place(id);
        self.job(id).has_key = self.job(id).key().is_some();
        self.side.results.remove(&id);
        true
    }

    /// Says whether this call is the first to cancel the job.
    pub fn cancel_at_once(&mut self, id: JobId) -> bool {
        let hour = self.hour;
        let job = self.job(id);
        let is_first = !job.is_cancelled;
        if job.visible(hour) == JobState::Running {
            job.unlock()
        } else {
            job.take_lock_away()
        }
        self.remove(id, State::Cancelled);
        is_first
    }

    pub fn delete(&mut self, id: JobId) {
        let job = self.jobs.remove(&id).unwrap();
        self.tidy_up(id, job.flow, true);
        if !State::ENDED.contains(&job.state) {
            self.lose(id);
        }
    }
}
