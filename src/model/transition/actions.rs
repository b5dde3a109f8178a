//! The transitions that operators and applications cause: actions, replacements and edits of a series.

use super::{Answer, Draft};
use crate::job::{Links, Placement, Series, ValidJob};
use crate::model::{Action, Effect, Flags, JobState, Refusal, State, state_of_series};
use crate::time::DbTime;

impl Draft<'_> {
    pub(super) fn act(&mut self, action: Action) -> Answer {
        let row = self.row;
        self.admit(action)?;
        match action {
            Action::RunNow => self.place(Some(row.now)),
            Action::Reschedule(at) => self.reschedule(DbTime::at_or_after(at)),
            Action::SetPriority(priority) => self.next.change.priority = Some(priority),
            Action::SetAttempts(attempts) => {
                self.next.change.attempts = Some(attempts);
                self.end_lock();
            }
            Action::Cancel if row.visible_state() == JobState::Running || row.has_history() => {
                self.request_cancellation()?;
            }
            Action::Terminate if row.has_history() => self.cancel(),
            Action::Cancel | Action::Terminate => self.cancel_now()?,
            Action::Suspend => {
                self.move_to(State::Suspended, None);
                self.add_if(row.has_key, Effect::RecheckKey);
            }
            Action::Resume => self.place(None),
            Action::Revive => self.revive(),
            Action::Delete => self.discard(),
        }
        Ok(())
    }

    /// Refuses an action that does not fit the row. Timers, tasks and joins take fewer actions than plain jobs do.
    fn admit(&self, action: Action) -> Answer {
        let (row, state) = (self.row, self.row.visible_state());
        let has_own_call = match action {
            _ if state.has_ended() => false,
            Action::Cancel | Action::Terminate | Action::Suspend | Action::Resume => row.is_task,
            _ => row.series.is_some(),
        };
        if has_own_call {
            return Err(Refusal::HasOwnCalls);
        }
        // A cancelled workflow must run to compensate, so it takes the actions that any other job does.
        if !matches!(action, Action::Cancel | Action::Terminate) && !row.has_history() {
            self.require_uncancelled()?;
        }
        self.require(action.states().contains(&state))
    }

    /// A job with the cancel flag can only end as cancelled. Any other change would let it run again.
    pub(super) fn require_uncancelled(&self) -> Answer {
        if self.row.is_cancelled() { Err(Refusal::WrongState(JobState::Cancelled)) } else { Ok(()) }
    }

    /// Leaves it to the job's owner to end it. A live lock and its version stay, so the job keeps its key and its slot
    /// until its handler has stopped.
    fn request_cancellation(&mut self) -> Answer {
        let row = self.row;
        self.require_uncancelled()?;
        self.flags |= Flags::CANCELLED;
        self.add_if(row.unique_key().is_some(), Effect::GiveUpUniqueKey);
        match row.has_live_lock() {
            true if row.has_history() => self.notify(),
            true => {}
            false => self.wake(),
        }
        Ok(())
    }

    /// Ends the row at once. If an earlier call has set the cancel flag, that call was the winner, and this one is told so.
    pub(super) fn cancel_now(&mut self) -> Answer {
        self.cancel();
        self.require_uncancelled()
    }

    pub(super) fn reschedule(&mut self, due_at: DbTime) {
        match self.row.state {
            State::Suspended => self.move_to(State::Suspended, Some(due_at)),
            _ => self.place(Some(due_at)),
        }
    }

    pub(super) fn revive(&mut self) {
        let row = self.row;
        (self.next.change.attempts, self.next.change.crashes) = (Some(0), Some(0));
        self.place(Some(row.now));
        self.flags.set(Flags::FOLLOWED_UP, row.is_linked(|links| links.follow_up.is_some()));
        self.add_if(row.unique_key().is_some() && !row.is_cancelled(), Effect::RetakeUniqueKey);
        self.add_if(row.flags.contains(Flags::KEEPS_RESULT), Effect::DropResult);
        self.add_if(row.has_history(), Effect::ReopenSteps);
        self.add_if(row.is_linked(|links| links.is_join), Effect::AcceptLosses);
        self.add_if(row.exclusive_key().is_some() && !row.has_key, Effect::RestoreKey);
        // A timer's last firing runs again as a plain job. With its spent series it would finish without running.
        self.next.change.clears_series =
            self.stored_series().is_some_and(|series| series.placement() == Placement::Over);
    }

    /// Gives a job that has not started the priority, tenant and due time of a new one. A locked job counts as started unless
    /// its owner must record a start and has not. Ending that lock makes the owner's attempt to record one fail. A
    /// workflow with a history has started, even while it waits.
    ///
    /// A debounced job is not put off beyond its longest wait. Once that is over its lock is left alone too, or a stream
    /// of updates could end each claim before the job has started.
    pub(super) fn replace(&mut self, job: &ValidJob) -> Answer {
        let row = self.row;
        let is_unstarted = row.flags & (Flags::RECORDS_START | Flags::STARTED) == Flags::RECORDS_START;
        self.require_uncancelled()?;
        self.require(!row.visible_state().has_ended() && !row.has_history())?;
        let was_tried = row.attempts > 0 || row.crashes > 0 || row.flags.contains(Flags::STARTED);
        self.require(!(was_tried && job.links.as_ref().is_some_and(|new| new.spares_tried)))?;
        // A child's workflow would get the result of another payload, and could cancel it.
        self.require(!row.flags.contains(Flags::CHILD))?;
        // A row keeps its exclusive key and its members, so a payload that asks for others would run without them.
        let own_key = row.links.as_ref().and_then(|links| links.exclusive.as_ref());
        let fits =
            |new: &Links| !new.is_join && new.exclusive.as_ref().is_none_or(|key| Some(key) == own_key);
        self.require(job.links.as_deref().is_none_or(fits))?;
        let stored_leeway = row.links.as_ref().and_then(|links| links.leeway);
        // A job that has failed an attempt has had its run, so this update begins a new wait.
        let leeway_left = job.leeway().and(stored_leeway).filter(|_| row.attempts == 0);
        let latest = leeway_left.map_or(DbTime::NEVER, |leeway| row.due_at + leeway);
        self.require(is_unstarted && latest > row.now || !row.has_live_lock())?;
        let change = &mut self.next.change;
        (change.priority, change.attempts, change.crashes) = (Some(job.priority), Some(0), Some(0));
        self.flags |= Flags::RECORDS_START;
        if job.links.as_ref().is_some_and(|new| new.follow_up.is_some()) {
            self.flags -= Flags::FOLLOWED_UP;
        }
        self.has_tenant = job.tenant.is_some();
        let due_at = job.due.time(row.now).min(latest);
        let leeway = job.leeway().map(|leeway| leeway.min(latest.since(due_at)));
        self.add_if(leeway != stored_leeway, Effect::SetLeeway(leeway));
        self.reschedule(due_at);
        Ok(())
    }

    /// Stores a new series. The lock and version stay, so a firing that is under way ends before the next begins.
    pub(super) fn edit_series(&mut self, series: &Series, is_declaration: bool) {
        let (row, (state, due_at)) = (self.row, state_of_series(series));
        let next_firing = |series: &Series| (series.placement(), series.failed_attempts());
        let has_moved = self.stored_series().is_none_or(|before| next_firing(&before) != next_firing(series));
        let change = &mut self.next.change;
        change.series = Some(series.to_json()).filter(|json| Some(json) != row.series.as_ref());
        change.attempts = has_moved.then(|| series.failed_attempts());
        // While no instance declared a task, its row was postponed beyond the firing that is due.
        change.due_at = (has_moved || is_declaration && row.due_at > due_at).then_some(due_at);
        // A timer's suspension is recorded only in its state, so that must stay. A task's is in its series.
        let stays_suspended = row.state == State::Suspended && !row.is_task;
        change.state = (state != row.state && !stays_suspended).then_some(state);
    }
}
