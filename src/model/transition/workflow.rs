//! The transitions of a workflow: its checkpoints, its waits, its mail and its restarts.

use super::{Answer, Draft};
use crate::model::{Checkpoint, Effect, Flags, JobState, Ordinal, State};
use crate::time::DbTime;

impl Draft<'_> {
    /// The lock and the version stay, because the workflow goes on under them.
    pub(super) fn checkpoint(&mut self, checkpoint: &Checkpoint) -> Answer {
        if checkpoint.yields_to_cancellation {
            self.require_uncancelled()?;
        }
        self.flags |= Flags::HAS_HISTORY;
        if checkpoint.children().next().is_some() {
            self.flags |= Flags::HAS_MAIL;
        }
        self.next.change.crashes = checkpoint.resets_crashes.then_some(0);
        self.add(Effect::SaveCheckpoint);
        Ok(())
    }

    /// Lets a workflow wait without a lock. One that was notified meanwhile runs again at once, because its owner may
    /// have decided to wait before the mail or the cancellation came.
    pub(super) fn park(&mut self, until: DbTime) {
        self.next.change.attempts = Some(0);
        if self.row.flags.contains(Flags::NOTIFIED) {
            return self.run_again();
        }
        self.flags |= Flags::PARKED;
        self.postpone(until);
    }

    pub(super) fn run_again(&mut self) {
        self.line_up(Some(self.row.now));
        self.add(Effect::Wake);
    }

    /// A workflow that is neither locked nor parked needs no wake-up, because it reads its mail before it next parks.
    pub(super) fn receive_mail(&mut self) -> Answer {
        let row = self.row;
        self.require(!State::ENDED.contains(&row.state))?;
        self.flags |= Flags::HAS_MAIL;
        if row.has_owner() {
            self.notify();
        } else if row.flags.contains(Flags::PARKED) {
            self.flags -= Flags::PARKED;
            self.reschedule(row.due_at.min(row.now));
            self.add(Effect::Wake);
        }
        Ok(())
    }

    pub(super) fn notify(&mut self) {
        self.flags |= Flags::NOTIFIED;
        self.add(Effect::Notify);
    }

    /// Makes a workflow that is not running due now, so that it can compensate, or go on from an earlier step.
    pub(super) fn wake(&mut self) {
        self.flags -= Flags::PARKED;
        self.place(Some(self.row.now));
    }

    pub(super) fn start_afresh(&mut self) {
        self.next.change.attempts = Some(0);
        self.add(Effect::ReplacePayload);
        self.add(Effect::Rewind(Ordinal::default()));
        self.flags |= Flags::HAS_HISTORY;
        self.run_again();
    }

    pub(super) fn restart(&mut self, from: Ordinal) -> Answer {
        let state = self.row.visible_state();
        self.require_uncancelled()?;
        self.require(self.row.has_history() && state != JobState::Running)?;
        match state {
            JobState::Dead => self.revive(),
            _ if state.has_ended() => self.require(false)?,
            _ => self.wake(),
        }
        self.next.change.attempts = Some(0);
        self.add(Effect::Rewind(from));
        Ok(())
    }

    /// Disposes of the history and the mail of a job that ends, or whose row is deleted.
    ///
    /// Deleting mail here could wait for a sender's open transaction, so that is left to the resolver. So is a history
    /// that stays or goes with a result, because the result may be expiring in another transaction. And so is one that an
    /// action ends: in a caller's transaction, MySQL would lock the gaps in which other workflows write.
    pub(super) fn tidy_up(&mut self) {
        let row = self.row;
        let loses_history = row.has_history() && self.next.deletes_row;
        let had_result = matches!(row.state, State::Dead | State::Finished | State::Cancelled);
        match row.flags.contains(Flags::KEEPS_RESULT) {
            _ if row.flags.contains(Flags::HAS_MAIL) => self.add(Effect::RecheckMail),
            true => self.add_if(loses_history && had_result, Effect::RecheckMail),
            false if self.is_by_owner => self.add_if(loses_history, Effect::DropHistory),
            false => self.add_if(loses_history, Effect::RecheckMail),
        }
    }
}
