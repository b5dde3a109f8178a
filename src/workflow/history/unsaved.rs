//! What a workflow has decided and not yet committed.

use std::collections::{BTreeSet, VecDeque};

use crate::job::{JobId, payload};
use crate::model::{Checkpoint, LockToken, MessageId, Ordinal, Record};

/// A larger fan-out is spread over several commits, so that other jobs' outcomes do not wait long behind it.
const RECORDS_PER_CHECKPOINT: usize = 5000;

#[derive(Default)]
pub(super) struct Unsaved {
    /// Each with the message that it has received.
    records: VecDeque<(Record, Option<MessageId>)>,
    discarded: Vec<MessageId>,
    abandoned: Vec<JobId>,
    fatal: Vec<Ordinal>,
    /// The places that have been given out, and whose commits have not been confirmed.
    pending: BTreeSet<Ordinal>,
    /// No step starts until everything up to here is committed.
    barrier: Ordinal,
    /// The last place that was given out.
    reserved: Ordinal,
    /// The last place that is known to be in the table.
    pub last: Ordinal,
}

impl Unsaved {
    pub fn begin(&mut self, token: LockToken) {
        self.reserved = Ordinal::under(token);
    }

    pub fn reserve(&mut self) -> Ordinal {
        self.reserved = self.reserved.next();
        self.pending.insert(self.reserved);
        self.reserved
    }

    /// The entry for this place has been committed, or never will be.
    pub fn settle(&mut self, ordinal: Ordinal) {
        self.pending.remove(&ordinal);
        self.last = self.last.max(ordinal);
    }

    pub fn is_saved_through(&self, ordinal: Ordinal) -> bool {
        self.pending.first().is_none_or(|&first| first > ordinal)
    }

    pub fn hold_back_steps(&mut self) {
        self.barrier = self.reserved;
    }

    pub fn holds_back_steps(&self) -> bool {
        !self.is_saved_through(self.barrier)
    }

    pub fn push(&mut self, record: Record, received: Option<MessageId>) {
        self.records.push_back((record, received));
    }

    pub fn discard(&mut self, message: MessageId) {
        self.discarded.push(message);
    }

    pub fn abandon(&mut self, children: impl IntoIterator<Item = JobId>) {
        self.abandoned.extend(children);
    }

    pub fn mark_fatal(&mut self, failures: impl Iterator<Item = Ordinal>) {
        self.fatal.extend(failures);
    }

    /// Whether some messages have been used and are still in the table. Reading the mail now would bring them back.
    pub fn has_used_mail(&self) -> bool {
        !self.discarded.is_empty() || self.records.iter().any(|(_, received)| received.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.records.len() + self.discarded.len() + self.abandoned.len() + self.fatal.len() == 0
    }

    pub fn take(&mut self) -> Option<Checkpoint> {
        if self.is_empty() {
            return None;
        }
        let mut checkpoint =
            Checkpoint { consumed: std::mem::take(&mut self.discarded), ..Checkpoint::default() };
        let mut bytes = 0;
        while checkpoint.records.len() < RECORDS_PER_CHECKPOINT
            && bytes < payload::MAX_BYTES
            && let Some((record, received)) = self.records.pop_front()
        {
            bytes += record.entry.bytes() + record.child.as_ref().map_or(0, |child| child.payload.len());
            checkpoint.records.push(record);
            checkpoint.consumed.extend(received);
        }
        // These two name children and entries, which must be stored by then.
        if self.records.is_empty() {
            (checkpoint.abandoned, checkpoint.fatal) =
                (std::mem::take(&mut self.abandoned), std::mem::take(&mut self.fatal));
        }
        Some(checkpoint)
    }
}
