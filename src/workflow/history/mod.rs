//! Matches what a workflow's code asks for with what its history holds, and decides what happens next.
//!
//! The code learns of the steps' endings one at a time, in the order of their entries, and runs as far as it can after
//! each. That holds for the first run as for a replay, so a replay takes the same path through parallel branches and
//! races. Nothing new starts while an ending that is on record can still be handed over.

mod steps;
mod unsaved;
mod waits;

use std::collections::hash_map::Entry as MapEntry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Poll, Waker};

pub(super) use self::steps::Verdict;
use self::unsaved::Unsaved;
use self::waits::Waits;
use crate::error::Result;
use crate::executor::StepAttempt;
use crate::job::{Due, ValidJob};
use crate::model::{
    Checkpoint, Entry, LockToken, MessageId, Ordinal, Record, RunOutcome, Stage, StepKey, StepKind,
};
use crate::time::DbTime;

const MOST_STEPS: usize = 200_000;
const MOST_BYTES: usize = 256 << 20;
/// About what an awaited step takes in memory, beyond its text.
const BYTES_PER_SLOT: usize = 700;

#[derive(Default)]
pub(super) struct History {
    /// The steps that the code has not finished with: those that it has yet to reach, and those that it awaits.
    slots: HashMap<StepKey, Slot>,
    /// How many slots have an entry that the code has not reached.
    unreached: usize,
    occurrences: HashMap<Arc<str>, u32>,
    /// The answers that [`History::changed`] has given, in this run or an earlier one.
    changes: HashMap<Arc<str>, bool>,
    /// The awaited steps that have ended, and whose code has not been told.
    endings: BTreeMap<Ordinal, StepKey>,
    /// The steps to start. It may still name some that have been dropped since.
    queued: VecDeque<StepKey>,
    /// The steps that the code has dropped unfinished, and whose withdrawal is not recorded yet.
    dropped: Vec<(StepKey, StepKind)>,
    /// The failures that the code has been told of since it last asked for a step.
    unanswered: Vec<Ordinal>,
    passed_deadline: Option<Ordinal>,
    waits: Waits,
    unsaved: Unsaved,
    /// How many steps are running their code.
    pub running: usize,
    pub steps: usize,
    bytes: usize,
    /// The place of the latest restart.
    pub generation: Ordinal,
    /// Once this is set, only compensations start.
    pub stop: Option<Stop>,
    /// Once this is set, nothing starts.
    pub exit: Option<Exit>,
    has_begun_rollback: bool,
}

/// Why a workflow must compensate.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stop {
    Cancelled,
    Failed(Arc<str>),
}

/// Why a workflow must give up its lock before its function has returned.
#[derive(Clone)]
pub(super) enum Exit {
    /// Its code is at fault.
    Halt(String),
    /// It ends in this way once its running steps have.
    With(RunOutcome),
    /// It ends in this way at once, because it has lost its lock or shutdown is out of time.
    Abort(RunOutcome),
}

#[derive(Default)]
struct Slot {
    entry: Option<Entry>,
    call: Option<Call>,
}

/// A step that the code awaits.
pub(super) struct Call {
    kind: StepKind,
    phase: Phase,
    waker: Option<Waker>,
    /// When a sleep ends or a wait times out, as the code has put it.
    limit: Option<Due>,
    /// The time under which it is among the timers.
    fires_at: Option<DbTime>,
    child: Option<Box<Result<ValidJob>>>,
    /// The entry for a failed attempt, which lacks its due time until the database's clock has been read.
    retry: Option<Box<Entry>>,
    /// The attempt that is running on the pool, which cannot be dropped.
    on_pool: Option<Arc<StepAttempt>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// It does nothing: it is a compensation that is not needed yet, or its workflow has stopped.
    Idle,
    Queued,
    MayStart,
    Running,
    /// It waits, and that is not on record yet.
    Unarmed,
    Waiting,
    /// It is among the endings.
    Ending,
    Ended,
    /// An earlier run dropped it, so this one is about to.
    Withdrawn,
}

/// What an awaited step is to do.
pub(super) enum Turn {
    /// Make the attempt with this number.
    Start(u32),
    Ended(Entry),
}

impl Call {
    pub fn new(kind: StepKind) -> Self {
        Self {
            kind,
            phase: Phase::Idle,
            waker: None,
            limit: None,
            fires_at: None,
            child: None,
            retry: None,
            on_pool: None,
        }
    }

    pub fn until(self, limit: Option<Due>) -> Self {
        Self { limit, ..self }
    }

    pub fn of_child(self, child: Result<ValidJob>) -> Self {
        Self { child: Some(child.into()), ..self }
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl History {
    /// Takes in the entries that were written since this last had the lock, and goes on under a new one.
    ///
    /// False if they contradict what the code has been told already, as they do after a restart. Only a replay helps then.
    pub fn resume(&mut self, token: LockToken, entries: Vec<Entry>) -> bool {
        let is_new = self.occurrences.is_empty();
        for entry in entries {
            let is_past =
                self.occurrences.get(&entry.key.name).is_some_and(|&count| entry.key.occurrence <= count);
            self.unsaved.last = entry.ordinal;
            match entry.kind {
                StepKind::Restart if !is_new => return false,
                StepKind::Restart => self.generation = entry.ordinal,
                StepKind::Change => {
                    _ = self.changes.insert(entry.key.name, entry.text.as_deref() == Some("true"))
                }
                StepKind::Rollback => {
                    self.has_begun_rollback = true;
                    self.stop(entry.text.map_or(Stop::Cancelled, Stop::Failed));
                }
                _ if is_past && !self.is_untold(&entry) => return false,
                _ => self.load(entry),
            }
        }
        self.unsaved.begin(token);
        self.waits.forget_news();
        true
    }

    /// Whether the code awaits this entry's step, and knows nothing of how that has ended.
    fn is_untold(&self, entry: &Entry) -> bool {
        let call = self.slots.get(&entry.key).and_then(|slot| slot.call.as_ref());
        call.is_some_and(|call| call.kind == entry.kind && call.phase != Phase::Ended)
    }

    fn load(&mut self, entry: Entry) {
        let key = entry.key.clone();
        self.unschedule(&key);
        if let MapEntry::Vacant(vacant) = self.slots.entry(key.clone()) {
            vacant.insert(Slot::default());
            (self.steps, self.unreached) = (self.steps + 1, self.unreached + 1);
        }
        self.replace_entry(entry);
        if !self.is_registered(&key) {
            self.schedule(&key);
        }
    }

    /// The place of the last entry that this knows of.
    pub fn last(&self) -> Ordinal {
        self.unsaved.last
    }

    /// The key of the next step with this name.
    pub fn next_key(&mut self, name: &str) -> StepKey {
        let name = self.occurrences.get_key_value(name).map_or_else(|| name.into(), |(name, _)| name.clone());
        let count = self.occurrences.entry(name.clone()).or_default();
        *count += 1;
        StepKey { name, occurrence: *count }
    }

    /// The code has reached a step, and awaits it. A compensation is only registered.
    pub fn claim(&mut self, key: &StepKey, call: Call) {
        self.unanswered.clear();
        let (kind, slot) = (call.kind, self.slots.entry(key.clone()).or_default());
        let recorded = slot.entry.as_ref().map(|entry| entry.kind);
        if let Some(recorded) = recorded.filter(|&recorded| recorded != kind) {
            return self
                .halt(format!("{key} is a {recorded} in its history, and the code now makes it a {kind}"));
        }
        slot.call = Some(call);
        match recorded {
            Some(_) => self.unreached -= 1,
            None => self.steps += 1,
        }
        if self.steps > MOST_STEPS {
            self.stop_at_limit("200,000 steps");
        }
        match kind {
            StepKind::Compensation if recorded.is_none() => {
                self.note(Entry::new(key.clone(), kind, Stage::Open, None))
            }
            StepKind::Compensation => {}
            _ => self.schedule(key),
        }
    }

    fn is_registered(&self, key: &StepKey) -> bool {
        self.slots[key]
            .call
            .as_ref()
            .is_some_and(|call| call.kind == StepKind::Compensation && call.phase == Phase::Idle)
    }

    /// Puts an awaited step wherever its entry says that it belongs.
    pub fn schedule(&mut self, key: &StepKey) {
        let Some(Slot { entry, call: Some(call) }) = self.slots.get_mut(key) else { return };
        let detail = entry.as_ref().map(|entry| entry.detail).unwrap_or_default();
        let is_wait = matches!(call.kind, StepKind::Sleep | StepKind::Signal | StepKind::Deadline);
        call.phase = match entry {
            _ if detail.is_withdrawn => Phase::Withdrawn,
            Some(entry) if entry.stage != Stage::Open => {
                self.endings.insert(entry.ordinal, key.clone());
                Phase::Ending
            }
            _ if detail.child.is_some() => Phase::Waiting,
            _ if self.stop.is_some() && call.kind != StepKind::Compensation => Phase::Idle,
            _ if is_wait || detail.due_at.is_some() => self.waits.add(key, call, entry.as_ref()),
            _ => {
                self.queued.push_back(key.clone());
                Phase::Queued
            }
        };
    }

    fn unschedule(&mut self, key: &StepKey) {
        let Some(Slot { entry, call: Some(call) }) = self.slots.get_mut(key) else { return };
        if let (Phase::Ending, Some(entry)) = (call.phase, entry) {
            self.endings.remove(&entry.ordinal);
        }
        self.waits.remove(key, call);
    }

    /// Asks what an awaited step is to do. If that is nothing, the waker is told when that changes.
    pub fn poll(&mut self, key: &StepKey, waker: &Waker) -> Poll<Turn> {
        let Some(Slot { entry, call: Some(call) }) = self.slots.get_mut(key) else { return Poll::Pending };
        match call.phase {
            Phase::Ended => {
                let entry = self.slots.remove(key).and_then(|slot| slot.entry);
                Poll::Ready(Turn::Ended(entry.expect("an ending is an entry")))
            }
            Phase::MayStart if self.stop.is_none() || call.kind == StepKind::Compensation => {
                (call.phase, self.running) = (Phase::Running, self.running + 1);
                Poll::Ready(Turn::Start(entry.as_ref().map_or(0, |entry| entry.detail.attempts) + 1))
            }
            _ => {
                call.waker = Some(waker.clone());
                Poll::Pending
            }
        }
    }

    /// Tells the code of the next ending, if that and everything before it has been committed.
    pub fn deliver(&mut self) -> bool {
        let Some(next) = self.endings.first_entry().filter(|next| self.unsaved.is_saved_through(*next.key()))
        else {
            return false;
        };
        let (ordinal, key) = next.remove_entry();
        let Some(Slot { entry: Some(entry), call: Some(call) }) = self.slots.get_mut(&key) else {
            return true;
        };
        call.enter(Phase::Ended);
        self.unanswered.extend(matches!(entry.stage, Stage::Failed | Stage::Fatal).then_some(ordinal));
        if call.kind == StepKind::Deadline {
            let cause = entry.text.clone().unwrap_or_default();
            self.passed_deadline = Some(ordinal);
            self.stop(Stop::Failed(cause));
        }
        true
    }

    /// Gives a step a new entry, and has that written with the next checkpoint.
    fn record(&mut self, entry: Entry, child: Option<Box<ValidJob>>, received: Option<MessageId>) {
        let entry = Entry { ordinal: self.unsaved.reserve(), ..entry };
        let supersedes = self.replace_entry(entry.clone());
        self.unsaved.push(Record { entry, supersedes, child }, received);
    }

    /// Records a decision of the code's. No step starts until it is committed, or a crash could undo the decision and
    /// keep what followed from it.
    fn note(&mut self, entry: Entry) {
        self.record(entry, None, None);
        self.unsaved.hold_back_steps();
    }

    /// Records a step's next entry, and moves the step on by it.
    fn advance(&mut self, entry: Entry, child: Option<Box<ValidJob>>, received: Option<MessageId>) {
        let key = entry.key.clone();
        self.unschedule(&key);
        self.record(entry, child, received);
        self.schedule(&key);
    }

    /// Returns the place of the entry that this one supersedes.
    fn replace_entry(&mut self, entry: Entry) -> Option<Ordinal> {
        self.bytes += entry.bytes();
        self.waits.note_child(&entry);
        let old = self.slots.get_mut(&entry.key).and_then(|slot| slot.entry.replace(entry));
        self.bytes -= old.as_ref().map_or(0, Entry::bytes);
        if self.bytes > MOST_BYTES {
            self.stop_at_limit("256 MiB");
        }
        old.map(|old| old.ordinal)
    }

    /// The code has dropped a step that had not ended for it.
    pub fn drop_call(&mut self, key: &StepKey) {
        let Some(call) = self.slots.get(key).and_then(|slot| slot.call.as_ref()) else { return };
        if let Some(attempt) = &call.on_pool {
            return attempt.withdraw();
        }
        self.running -= usize::from(call.phase == Phase::Running);
        self.dropped.push((key.clone(), call.kind));
        self.unschedule(key);
        self.slots.entry(key.clone()).or_default().call = None;
    }

    /// Records the withdrawal of the dropped steps, and cancels their children.
    ///
    /// This is only for code that goes on. What a function drops by failing must run when its workflow is revived.
    pub fn withdraw_dropped(&mut self) {
        for (key, kind) in std::mem::take(&mut self.dropped) {
            let known = self.slots.get(&key).and_then(|slot| slot.entry.clone());
            let mut entry = known.unwrap_or_else(|| Entry::new(key.clone(), kind, Stage::Open, None));
            if !std::mem::replace(&mut entry.detail.is_withdrawn, true) {
                self.unsaved.abandon(entry.detail.child.filter(|_| entry.stage == Stage::Open));
                self.note(entry);
            }
            self.slots.remove(&key);
        }
    }

    /// Lets the withdrawn steps go on after all, and says whether there were any. That is for code which awaits nothing
    /// else, because it was changed or revived since it dropped them.
    pub fn take_back_withdrawals(&mut self) -> bool {
        let is_awaited = |slot: &&Slot| slot.call.as_ref().is_some_and(|call| call.phase == Phase::Withdrawn);
        let mut entries: Vec<_> =
            self.slots.values().filter(is_awaited).filter_map(|slot| slot.entry.clone()).collect();
        entries.sort_by_key(|entry| entry.ordinal);
        let has_any = !entries.is_empty();
        for mut entry in entries {
            entry.detail.is_withdrawn = false;
            // Its child was cancelled, so it needs another.
            entry.detail.child.take_if(|_| entry.stage == Stage::Open);
            self.advance(entry, None, None);
            self.unsaved.hold_back_steps();
        }
        has_any
    }

    /// Whether a change of the code applies. It does not if the history goes on beyond this point, because the old code
    /// has been here. The answer is recorded, so that it stays the same when the history grows.
    pub fn changed(&mut self, name: &str) -> bool {
        if let Some(&answer) = self.changes.get(name) {
            return answer;
        }
        let (key, answer) = (StepKey { name: name.into(), occurrence: 0 }, self.unreached == 0);
        self.changes.insert(key.name.clone(), answer);
        self.note(Entry::new(key, StepKind::Change, Stage::Done, Some(answer.to_string().into())));
        answer
    }

    /// A workflow that must compensate does not start afresh, which would drop its compensations.
    pub fn start_afresh(&mut self, input: Arc<str>) {
        if self.stop.is_none() {
            self.exit.get_or_insert(Exit::With(RunOutcome::Afresh(input)));
        }
    }

    pub fn halt(&mut self, cause: String) {
        if matches!(self.exit, None | Some(Exit::With(_))) {
            self.exit = Some(Exit::Halt(cause));
        }
    }

    /// Starts no further step, and ends no further wait. The steps that are running go on, and the code is told of their
    /// endings, so that it can register their compensations.
    pub fn stop(&mut self, stop: Stop) {
        if self.stop.is_none() {
            self.stop = Some(stop);
            self.exit.take_if(|exit| matches!(exit, Exit::With(RunOutcome::Afresh(_))));
            self.queued.clear();
            self.waits.keep_only_children();
        }
    }

    fn stop_at_limit(&mut self, limit: &str) {
        let cause =
            format!("the workflow's history is over the limit of {limit}; a long loop must start afresh");
        self.stop(Stop::Failed(cause.into()));
    }

    /// Whether any compensation is registered, in this run or an earlier one.
    pub fn has_compensations(&self) -> bool {
        self.compensations().next().is_some()
    }

    /// A compensation that an earlier run registered and that the code has not reached this time.
    pub fn missing_compensation(&self) -> Option<&StepKey> {
        let missing =
            self.compensations().filter(|(entry, slot)| slot.call.is_none() && entry.stage != Stage::Done);
        missing.map(|(entry, _)| &entry.key).min()
    }

    fn compensations(&self) -> impl Iterator<Item = (&Entry, &Slot)> {
        let recorded = self.slots.values().filter_map(|slot| Some((slot.entry.as_ref()?, slot)));
        recorded.filter(|(entry, _)| entry.kind == StepKind::Compensation)
    }

    /// Records that the compensations begin. From then on the workflow cannot go forward, whatever its code becomes.
    pub fn begin_rollback(&mut self, stop: &Stop) {
        if !std::mem::replace(&mut self.has_begun_rollback, true) {
            let cause = if let Stop::Failed(cause) = stop { Some(cause.clone()) } else { None };
            self.note(Entry::new(StepKey::of_engine(), StepKind::Rollback, Stage::Done, cause));
        }
    }

    /// Marks the failures that the workflow dies of, so that a revival tries those steps again. They are the one that its
    /// function returned, and unless it has compensated, its deadline and those to which it has answered
    /// with no further step.
    pub fn mark_fatal(&mut self, returned: Option<Ordinal>) {
        let others =
            self.unanswered.drain(..).chain(self.passed_deadline).filter(|_| !self.has_begun_rollback);
        self.unsaved.mark_fatal(others.chain(returned));
    }

    /// About how much memory its execution holds, if the code keeps every value that it has been given.
    pub fn weight(&self) -> usize {
        self.bytes + self.slots.len() * BYTES_PER_SLOT
    }

    /// A step that has ended, and whose branch has not been polled since.
    pub fn unheard_ending(&self) -> Option<&StepKey> {
        let is_unheard = |slot: &Slot| {
            slot.call.as_ref().is_some_and(|it| it.phase == Phase::Ended && it.kind != StepKind::Deadline)
        };
        self.slots.iter().find(|(_, slot)| is_unheard(slot)).map(|(key, _)| key)
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved.is_empty()
    }

    /// What to commit next, if there is anything.
    pub fn take_checkpoint(&mut self) -> Option<Checkpoint> {
        self.unsaved.take()
    }

    pub fn saved(&mut self, checkpoint: &Checkpoint) {
        checkpoint.records.iter().for_each(|record| self.unsaved.settle(record.entry.ordinal));
    }
}
