//! Starts the steps that run code or enqueue a job, and records how their attempts end.

use std::sync::Arc;
use std::time::Duration;

use super::{Call, History, Phase, Slot};
use crate::executor::StepAttempt;
use crate::job::{Due, JobId};
use crate::model::{Checkpoint, Detail, Entry, Record, Stage, StepKey, StepKind};

/// What has become of one attempt.
pub(in crate::workflow) enum Verdict {
    Done(Arc<str>),
    /// Its own transaction has committed this entry.
    Committed(Entry),
    Failed(Arc<str>),
    /// It runs again after this delay. With an error, it has spent an attempt.
    Again(Duration, Option<Arc<str>>),
    /// It did not start, or was stopped through no fault of its own.
    Undecided,
}

impl History {
    /// Starts the queued steps, and says whether there were any.
    pub fn start_steps(&mut self) -> bool {
        if self.queued.is_empty() || self.unsaved.holds_back_steps() || self.waits.holds_back_steps() {
            return false;
        }
        while let Some(key) = self.queued.pop_front() {
            let call = self.call_mut(&key);
            let Some(call) = call.filter(|call| call.phase == Phase::Queued) else { continue };
            let entry =
                |stage, text: Option<String>| Entry::new(key.clone(), call.kind, stage, text.map(Arc::from));
            let with_child =
                |entry, id: JobId| Entry { detail: Detail { child: Some(id), ..Detail::default() }, ..entry };
            let (entry, child) = match call.child.take().map(|child| *child) {
                None => {
                    call.enter(Phase::MayStart);
                    continue;
                }
                Some(Err(refusal)) => (entry(Stage::Failed, Some(refusal.to_string())), None),
                Some(Ok(child)) if call.kind == StepKind::Job => {
                    (with_child(entry(Stage::Open, None), child.id), Some(child))
                }
                Some(Ok(child)) => {
                    (with_child(entry(Stage::Done, Some(format!("\"{}\"", child.id))), child.id), Some(child))
                }
            };
            self.advance(entry, child.map(Box::new), None);
        }
        true
    }

    /// A step's attempt goes to the pool, where dropping the step cannot stop it.
    pub fn runs_on_pool(&mut self, attempt: &Arc<StepAttempt>) {
        self.update_call(&attempt.key, |call| call.on_pool = Some(attempt.clone()));
    }

    /// The checkpoint for a transactional step, which has its place among the endings from now on. While it is unknown
    /// whether its commit went through, that place holds back every later ending.
    pub fn prepare_commit(&mut self, key: &StepKey, value: Arc<str>) -> Checkpoint {
        let entry =
            Entry { ordinal: self.unsaved.reserve(), ..self.next_entry(key, Stage::Done, Some(value)) };
        self.endings.insert(entry.ordinal, key.clone());
        let supersedes = self.slots[key].entry.as_ref().map(|entry| entry.ordinal);
        let yields_to_cancellation = entry.kind != StepKind::Compensation;
        Checkpoint {
            records: vec![Record { entry, supersedes, child: None }],
            yields_to_cancellation,
            ..Checkpoint::default()
        }
    }

    pub fn release_place(&mut self, entry: &Entry) {
        self.endings.remove(&entry.ordinal);
        self.unsaved.settle(entry.ordinal);
    }

    pub fn end_attempt(&mut self, key: &StepKey, verdict: Verdict) {
        self.running -= 1;
        let call = self.call_mut(key).expect("a running step is awaited");
        let (is_dropped, kind) =
            (call.on_pool.take().is_some_and(|attempt| attempt.is_withdrawn()), call.kind);
        call.phase = Phase::Idle;
        let may_go_on = self.stop.is_none() || kind == StepKind::Compensation;
        match verdict {
            Verdict::Done(value) => self.advance(self.next_entry(key, Stage::Done, Some(value)), None, None),
            Verdict::Committed(entry) => {
                self.release_place(&entry);
                self.replace_entry(entry);
                self.schedule(key);
            }
            Verdict::Failed(error) => {
                self.advance(self.failed_entry(key, Stage::Failed, Some(error)), None, None)
            }
            Verdict::Again(delay, error) if may_go_on => {
                let entry = self.failed_entry(key, Stage::Open, error);
                self.update_call(key, |call| {
                    (call.phase, call.limit, call.retry) =
                        (Phase::Unarmed, Some(Due::After(delay)), Some(entry.into()));
                });
                self.waits.arm_later(key);
            }
            Verdict::Undecided if may_go_on => self.enqueue(key),
            Verdict::Again(..) | Verdict::Undecided => {}
        }
        if is_dropped {
            self.drop_call(key);
        }
    }

    pub(super) fn enqueue(&mut self, key: &StepKey) {
        self.update_call(key, |call| call.phase = Phase::Queued);
        self.queued.push_back(key.clone());
    }

    pub(super) fn call_mut(&mut self, key: &StepKey) -> Option<&mut Call> {
        self.slots.get_mut(key)?.call.as_mut()
    }

    fn update_call(&mut self, key: &StepKey, update: impl FnOnce(&mut Call)) {
        self.call_mut(key).map(update);
    }

    /// An entry for a known step, which keeps its count of attempts and its child.
    pub(super) fn next_entry(&self, key: &StepKey, stage: Stage, text: Option<Arc<str>>) -> Entry {
        let Slot { entry, call } = &self.slots[key];
        let kind = call.as_ref().map(|call| call.kind).or(entry.as_ref().map(|entry| entry.kind));
        let Detail { attempts, child, .. } = entry.as_ref().map(|entry| entry.detail).unwrap_or_default();
        let entry = Entry::new(key.clone(), kind.expect("a slot has a call or an entry"), stage, text);
        Entry { detail: Detail { attempts, child, ..Detail::default() }, ..entry }
    }

    fn failed_entry(&self, key: &StepKey, stage: Stage, error: Option<Arc<str>>) -> Entry {
        let mut entry = self.next_entry(key, stage, error);
        entry.detail.attempts += u32::from(entry.text.is_some());
        entry
    }
}
