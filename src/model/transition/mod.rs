//! Decides what becomes of a job. Every change of a stored job's state goes through [`transition`].
//!
//! Claims are the exception in form only: they lock many rows in one statement, and change no state. The fast paths
//! that delete finished jobs and pass their keys on are special cases of this function, and the model test runs with
//! them on and off to prove it.

mod actions;
mod change;
mod owner;
mod row;
#[cfg(test)]
mod tests;
mod workflow;

use std::sync::Arc;

pub(crate) use self::change::*;
pub(crate) use self::row::JobRow;
use crate::job::{Due, Failure, Links, Placement, Series, ValidJob};
use crate::model::{Action, Ending, Flags, Ordinal, State, TAKEOVERS_COUNTED, Write};
use crate::time::DbTime;

/// Something that happens to a stored job.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Event<'a> {
    /// A write by the row's owner. The store has checked the owner and the version.
    Write(&'a Write),
    Action(Action),
    /// A new job with the same unique key takes this one's place. It is refused if this one has started.
    Replace(&'a ValidJob),
    /// The job is first in line for its exclusive key, and nobody holds that.
    KeyFreed,
    /// The job's time has come, in one of [`State::PROMOTED`].
    CameDue,
    /// A join has begun to wait for the job.
    Awaited,
    /// A new job that was to keep its result has found this one holding its unique key.
    ResultWanted,
    /// A signal has been sent to the job, or one of its children has ended.
    Mail,
    /// An operator has a workflow go on from this place in its history.
    Restart(Ordinal),
    /// The last member of this join has finished.
    MembersFinished,
    /// The job cannot ever start, for this reason: a member of its join is lost, or its row in the inbox was unsound.
    Doomed(&'a str),
    /// A port takes back the slot of an expired lock.
    Revoke,
    /// A timer or a task gets a new series.
    EditSeries(&'a Series),
    /// An instance declares a task, with this series.
    Declare(&'a Series),
    /// A timer is cancelled or a task is removed, even during a firing.
    EndSeries,
    /// History has been kept for long enough.
    Prune,
}

/// The state of a new job's row.
pub(crate) fn initial_state(job: &ValidJob) -> State {
    let state = match job.links.as_deref() {
        _ if job.series.is_some() => State::Service,
        Some(Links { is_join: true, .. }) => State::Joining,
        Some(Links { exclusive: Some(_), .. }) => State::Waiting,
        _ if job.due == Due::Now => State::Async,
        _ => State::Timer,
    };
    stored_form(state, job.tenant.is_some(), job.due == Due::Now)
}

/// The state in which a row is stored. The rules are written for `Async`, `Timer` and `Waiting`, and only this knows
/// that each has a second form, which keeps some of its jobs apart in the indexes.
fn stored_form(state: State, has_tenant: bool, is_due: bool) -> State {
    match state {
        State::Async if has_tenant => State::TenantAsync,
        State::Timer if has_tenant => State::TenantTimer,
        State::Waiting if !is_due => State::KeyTimer,
        _ => state,
    }
}

/// The flags of a new job's row.
pub(crate) fn initial_flags(job: &ValidJob) -> Flags {
    let mut flags = Flags::empty();
    flags.set(Flags::KEEPS_RESULT, job.keeps_result);
    if let Some(links) = &job.links {
        flags.set(Flags::CHILD, links.workflow.is_some());
        flags.set(Flags::HAS_KEYS, links.has_keys());
        flags.set(Flags::RECORDS_START, links.replaces);
    }
    flags
}

/// The state and due time of a timer's or a task's row, between its firings.
pub(crate) fn state_of_series(series: &Series) -> (State, DbTime) {
    match series.placement() {
        Placement::Due(time) => (State::Service, time),
        Placement::Retry(_) => (State::Service, DbTime::default()),
        Placement::Disabled => (State::Suspended, DbTime::default()),
        Placement::Spent | Placement::Over => (State::Spent, DbTime::default()),
    }
}

/// Decides what an event does to a row. The row must stay locked until the result has been written.
pub(crate) fn transition(row: &JobRow, event: Event<'_>) -> Transition {
    let mut draft = Draft {
        row,
        is_by_owner: matches!(event, Event::Write(_)),
        has_tenant: row.has_tenant,
        flags: row.flags,
        next: Transition::default(),
    };
    let refusal = draft.handle(event).err();
    let Draft { flags, mut next, .. } = draft;
    if next.deletes_row {
        next.change = Change::default();
    } else if flags != row.flags {
        next.change.flags = Some(flags);
    }
    Transition { refusal, ..next }
}

/// A transition that is being worked out.
struct Draft<'a> {
    row: &'a JobRow,
    is_by_owner: bool,
    has_tenant: bool,
    flags: Flags,
    next: Transition,
}

type Answer = std::result::Result<(), Refusal>;

impl Draft<'_> {
    fn handle(&mut self, event: Event<'_>) -> Answer {
        let row = self.row;
        match event {
            Event::Write(write) => self.write(write)?,
            Event::Action(action) => self.act(action)?,
            Event::Replace(job) => self.replace(job)?,
            Event::KeyFreed => {
                self.require(row.state == State::Waiting && row.due_at <= row.now)?;
                self.move_to(State::Async, None);
                self.add(Effect::Wake);
            }
            Event::CameDue => {
                self.require(State::PROMOTED.contains(&row.state) && row.due_at <= row.now)?;
                self.line_up(None);
                self.add_if(row.state == State::TenantTimer, Effect::Wake);
            }
            Event::Awaited => {
                self.require(!row.visible_state().has_ended())?;
                self.flags |= Flags::JOIN_MEMBER;
            }
            Event::ResultWanted => {
                self.require(!row.visible_state().has_ended())?;
                self.flags |= Flags::KEEPS_RESULT;
            }
            Event::Mail => self.receive_mail()?,
            Event::Restart(from) => self.restart(from)?,
            Event::MembersFinished => {
                self.require(row.state == State::Joining)?;
                self.line_up(None);
                self.add(Effect::Wake);
            }
            Event::Doomed(reason) => {
                self.require(!row.visible_state().has_ended())?;
                self.die(Failure::new(row.attempts, reason), false);
            }
            Event::Revoke => {
                self.require(self.has_expired_lock())?;
                self.end_lock();
            }
            Event::EditSeries(series) => self.edit_series(series, false),
            Event::Declare(series) => self.edit_series(series, true),
            Event::EndSeries if row.is_task => self.discard(),
            Event::EndSeries => self.cancel_now()?,
            Event::Prune => {
                self.require(State::ENDED.contains(&row.state))?;
                self.discard();
            }
        }
        Ok(())
    }

    fn require(&self, condition: bool) -> Answer {
        if condition { Ok(()) } else { Err(Refusal::WrongState(self.row.visible_state())) }
    }

    fn add(&mut self, effect: Effect) {
        self.next.effects.push(effect);
    }

    fn add_if(&mut self, condition: bool, effect: Effect) {
        self.next.effects.extend(condition.then_some(effect));
    }

    fn has_expired_lock(&self) -> bool {
        self.row.has_owner() && !self.row.has_live_lock()
    }

    /// Leaves the row without an owner. Ending an expired lock counts as a takeover, unless the count of crashes is set
    /// already. Otherwise an operator's action would hide that the job's instance died.
    fn end_lock(&mut self) {
        if self.has_expired_lock() && self.row.crashes < TAKEOVERS_COUNTED {
            self.next.change.crashes.get_or_insert(self.row.crashes + 1);
        }
        self.next.change.lock = LockChange::End;
        self.flags -= Flags::STARTED;
    }

    /// Gives the row a state, and a due time unless that is `None`.
    fn move_to(&mut self, state: State, due_at: Option<DbTime>) {
        self.end_lock();
        let state = stored_form(state, self.has_tenant, due_at.unwrap_or(self.row.due_at) <= self.row.now);
        (self.next.change.state, self.next.change.due_at) = (Some(state), due_at);
        self.add_if(State::PROMOTED.contains(&state), Effect::WakeResolver);
    }

    /// Sends the job wherever it belongs. A join that has not started is checked again, because it heard nothing of
    /// its members while it was suspended or dead.
    fn place(&mut self, due_at: Option<DbTime>) {
        let row = self.row;
        let may_have_members = row.is_linked(|links| links.is_join)
            && !row.holds_key()
            && matches!(row.state, State::Joining | State::Suspended | State::Dead);
        if may_have_members {
            self.move_to(State::Joining, due_at);
            self.add(Effect::CheckMembers);
        } else {
            self.line_up(due_at);
        }
    }

    /// Places a job that has no join to wait for. The holder of a key keeps it if it is due, or if its order is strict.
    fn line_up(&mut self, due_at: Option<DbTime>) {
        let row = self.row;
        let is_due = due_at.unwrap_or(row.due_at) <= row.now;
        let keeps_key = row.holds_key() && (is_due || row.is_linked(|links| links.is_strict));
        match () {
            () if row.is_schedulers => self.move_to(State::Service, due_at),
            () if row.exclusive_key().is_some() && !keeps_key => self.wait_for_key(due_at),
            () if is_due => self.move_to(State::Async, due_at),
            () => self.move_to(State::Timer, due_at),
        }
    }

    /// Sets a job aside until its owner wants it to run again. Unless its order is strict, it lets go of its key.
    fn postpone(&mut self, due_at: DbTime) {
        match self.row {
            row if row.is_schedulers => self.move_to(State::Service, Some(due_at)),
            row if row.has_key && !row.is_linked(|links| links.is_strict) => self.wait_for_key(Some(due_at)),
            _ => self.move_to(State::Timer, Some(due_at)),
        }
    }

    /// Puts the job in line for its key. The key is rechecked, for this job or, if this one held it, for the next.
    fn wait_for_key(&mut self, due_at: Option<DbTime>) {
        self.move_to(State::Waiting, due_at);
        self.add(Effect::RecheckKey);
    }

    /// Makes the job a dead letter. One that keeps its key holds up the jobs behind it, as strict order demands.
    fn die(&mut self, failure: Failure, keeps_key: bool) {
        let row = self.row;
        self.move_to(State::Dead, Some(row.now));
        self.report(|| Ending::Dead(failure.message.as_str().into()));
        self.next.change.failure = Some(failure);
        self.next.change.clears_key = row.has_key && !keeps_key;
        self.add_if(row.holds_key() && !keeps_key, Effect::RecheckKey);
        self.tell_others(Fate::Dead);
        let has_follow_up = row.is_linked(|links| links.follow_up.is_some());
        self.add_if(has_follow_up && !row.flags.contains(Flags::FOLLOWED_UP), Effect::EnqueueFollowUp);
    }

    /// Passes the job's end to those who wait for it.
    fn report(&mut self, ending: impl FnOnce() -> Ending) {
        let flags = self.row.flags;
        self.add_if(flags.contains(Flags::KEEPS_RESULT), Effect::KeepResult);
        self.add_if(flags.contains(Flags::CHILD), Effect::TellParent);
        self.next.ending = flags.is_awaited().then(ending);
    }

    fn finish(&mut self, value: Option<&Arc<str>>) {
        self.report(|| Ending::Finished(value.cloned().unwrap_or_else(|| "null".into())));
        self.end(State::Finished, Fate::Finished);
        self.add_if(self.row.has_key, Effect::PassKeyOn);
    }

    fn cancel(&mut self) {
        self.report(|| Ending::Cancelled);
        self.end(State::Cancelled, Fate::Lost);
        self.add_if(self.row.has_key, Effect::RecheckKey);
    }

    /// Ends the job for good: its row becomes history or is deleted.
    fn end(&mut self, state: State, fate: Fate) {
        let row = self.row;
        self.move_to(state, Some(row.now));
        // These two flags tell whoever deletes the row later what goes with it.
        self.flags &= Flags::HAS_HISTORY | Flags::KEEPS_RESULT;
        (self.next.change.clears_key, self.next.deletes_row) = (row.has_key, !row.keeps_history);
        self.tidy_up();
        self.tell_others(fate);
    }

    /// Deletes a dead letter, a task or a piece of history.
    fn discard(&mut self) {
        self.next.deletes_row = true;
        self.tidy_up();
        if State::ENDED.contains(&self.row.state) {
            let drop_keys = Effect::DropKeys { business_key: true, memberships: false };
            self.add_if(self.row.is_linked(Links::has_keys), drop_keys);
        } else {
            self.tell_others(Fate::Lost);
            self.add_if(self.row.has_key, Effect::RecheckKey);
        }
    }

    /// Tells the job's joins how it ended, and drops its keys. A join that has not marked the job yet finds out later.
    ///
    /// The job can be found by its business key for as long as its row stays. Only a job that has finished leaves its
    /// joins, because a join takes a member without a row in the keys table for finished.
    fn tell_others(&mut self, fate: Fate) {
        let (row, is_lost) = (self.row, fate == Fate::Lost);
        let is_member = row.flags.contains(Flags::JOIN_MEMBER);
        let drop_keys =
            Effect::DropKeys { business_key: self.next.deletes_row, memberships: fate == Fate::Finished };
        self.add_if(is_member, Effect::NotifyJoins(fate));
        self.add_if(is_member || row.is_linked(Links::has_keys), drop_keys);
        self.add_if(is_lost, Effect::RememberLoss);
        self.add_if(is_lost && row.is_linked(|links| links.is_join), Effect::ForgetMembers);
    }
}
