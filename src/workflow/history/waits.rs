//! Ends the steps that wait for a time, a signal or a child.
//!
//! They end in the order of the database's clock, by their due times and the times at which their messages were sent. So
//! a signal that came in time beats its timeout, and one that came late does not, however late the workflow wakes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::{Call, History, Phase};
use crate::job::{Due, JobId};
use crate::model::{Ending, Entry, Mail, Message, Stage, StepKey, StepKind};
use crate::time::DbTime;

type NamedMessage<'a> = (&'a Arc<str>, &'a Message);

/// The name of the messages that children send.
const CHILDREN: &str = "";

#[derive(Default)]
pub(super) struct Waits {
    timers: BTreeSet<(DbTime, StepKey)>,
    /// For each name of a signal, the occurrences that wait for it.
    receivers: BTreeMap<Arc<str>, BTreeSet<u32>>,
    children: HashMap<JobId, StepKey>,
    has_abandoned_children: bool,
    /// The waits that are not on record. A duration counts from a reading of the clock that is taken after the code has
    /// asked for it, or it could end early.
    unarmed: Vec<StepKey>,
    /// Those of them for which that reading is under way.
    arming: Vec<StepKey>,
    /// The database's clock and the mail, unless they must be read again.
    news: Option<(DbTime, HashMap<Arc<str>, Mail>)>,
    /// Whether the next thing to happen is that a step receives a signal which has been read already.
    has_signal_in_hand: bool,
}

impl Waits {
    /// Returns the phase that the step is in now.
    pub fn add(&mut self, key: &StepKey, call: &mut Call, entry: Option<&Entry>) -> Phase {
        let recorded = entry.and_then(|entry| entry.detail.due_at);
        if call.kind == StepKind::Signal {
            self.receivers.entry(key.name.clone()).or_default().insert(key.occurrence);
        }
        call.fires_at = match call.limit {
            None if call.kind == StepKind::Signal => None,
            Some(Due::At(time)) => recorded.or(Some(DbTime::at_or_after(time))),
            _ => recorded,
        };
        self.timers.extend(call.fires_at.map(|time| (time, key.clone())));
        if entry.is_some() && (recorded.is_some() || call.limit.is_none()) {
            return Phase::Waiting;
        }
        self.arm_later(key);
        Phase::Unarmed
    }

    pub fn arm_later(&mut self, key: &StepKey) {
        self.unarmed.push(key.clone());
    }

    pub fn remove(&mut self, key: &StepKey, call: &mut Call) {
        if let Some(time) = call.fires_at.take() {
            self.timers.remove(&(time, key.clone()));
        }
        if let Some(occurrences) = self.receivers.get_mut(&key.name) {
            occurrences.remove(&key.occurrence);
            if occurrences.is_empty() {
                self.receivers.remove(&key.name);
            }
        }
    }

    /// Keeps track of the children that have yet to end, whether or not the code has reached their steps.
    pub fn note_child(&mut self, entry: &Entry) {
        match entry.detail.child {
            Some(child) if entry.stage == Stage::Open && !entry.detail.is_withdrawn => {
                self.children.insert(child, entry.key.clone());
            }
            Some(child) => _ = self.children.remove(&child),
            None => {}
        }
    }

    pub fn keep_only_children(&mut self) {
        *self = Self { children: std::mem::take(&mut self.children), ..Self::default() };
    }

    pub fn forget_news(&mut self) {
        self.news = None;
    }

    /// A deadline may have passed while there is no news. And a signal is received only while no other ending is on its
    /// way to the code, so new steps must not keep adding some.
    pub fn holds_back_steps(&self) -> bool {
        self.news.is_none() && !self.timers.is_empty() || self.has_signal_in_hand
    }

    fn is_empty(&self) -> bool {
        self.timers.is_empty() && self.receivers.is_empty() && self.children.is_empty()
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.receivers.keys().map(|name| &**name).chain((!self.children.is_empty()).then_some(CHILDREN))
    }

    /// The clock, and the oldest message that is awaited. `None` if the news cannot tell.
    fn oldest_message(&self) -> Option<(DbTime, Option<NamedMessage<'_>>)> {
        let (now, mail) = self.news.as_ref()?;
        let mut oldest = None;
        for name in self.names() {
            let (name, mail) =
                mail.get_key_value(name).filter(|(_, it)| !(it.messages.is_empty() && it.has_more))?;
            let first = mail.messages.front().map(|message| (name, message));
            oldest = oldest.into_iter().chain(first).min_by_key(|(_, message): &(_, &Message)| message.id);
        }
        Some((*now, oldest))
    }

    fn take_message(&mut self, name: &str) -> Option<Message> {
        self.news.as_mut()?.1.get_mut(name)?.messages.pop_front()
    }
}

impl History {
    /// Ends the waits that the news allow, and says whether there were any.
    pub fn end_waits(&mut self) -> bool {
        let mut has_ended_any = false;
        self.waits.has_signal_in_hand = false;
        while !self.waits.is_empty()
            && let Some((now, message)) = self.waits.oldest_message()
        {
            let is_due =
                |time: DbTime| time <= now && message.is_none_or(|(_, message)| time < message.sent_at);
            match (self.waits.timers.first().filter(|(time, _)| is_due(*time)), message) {
                (Some((_, key)), _) => self.fire(&key.clone()),
                (None, Some((name, _))) if &**name == CHILDREN => self.receive_child(),
                (None, Some((name, _))) => {
                    let name = name.clone();
                    self.waits.has_signal_in_hand = true;
                    // An ending that comes first may make the code drop this wait, which must then have consumed nothing.
                    if !self.endings.is_empty() {
                        break;
                    }
                    self.receive_signal(name);
                }
                (None, None) => break,
            }
            has_ended_any = true;
        }
        has_ended_any
    }

    fn fire(&mut self, key: &StepKey) {
        let mut entry = self.next_entry(key, Stage::Done, None);
        match entry.kind {
            StepKind::Sleep => {}
            StepKind::Signal => entry.stage = Stage::TimedOut,
            StepKind::Deadline => {
                (entry.stage, entry.text) =
                    (Stage::Failed, Some("the workflow has passed its deadline".into()))
            }
            _ => {
                self.unschedule(key);
                return self.enqueue(key);
            }
        }
        self.advance(entry, None, None);
        self.unsaved.hold_back_steps();
    }

    fn receive_signal(&mut self, name: Arc<str>) {
        let occurrence = *self.waits.receivers[&name].first().expect("a name with no receiver is removed");
        let message = self.waits.take_message(&name).expect("it has just been looked at");
        self.receive(&StepKey { name, occurrence }, message);
    }

    fn receive_child(&mut self) {
        let message = self.waits.take_message(CHILDREN).expect("it has just been looked at");
        match self.waits.children.get(&message.child).cloned() {
            Some(key) => self.receive(&key, message),
            None => self.unsaved.discard(message.id),
        }
    }

    fn receive(&mut self, key: &StepKey, Message { id, child, ending, .. }: Message) {
        let (stage, text) = match ending {
            Ending::Finished(value) => (Stage::Done, value),
            Ending::Dead(error) => (Stage::Failed, format!("the job {child} has failed: {error}").into()),
            Ending::Cancelled => (Stage::Failed, format!("the job {child} was cancelled").into()),
        };
        self.advance(self.next_entry(key, stage, Some(text)), None, Some(id));
    }

    /// The names of the messages to read together with the clock, if the waits need that now.
    pub fn take_request_for_news(&mut self) -> Option<Vec<Arc<str>>> {
        let (slots, waits) = (&self.slots, &mut self.waits);
        let is_unarmed = |key: &StepKey| {
            slots.get(key).and_then(|it| it.call.as_ref()).is_some_and(|it| it.phase == Phase::Unarmed)
        };
        while waits.unarmed.pop_if(|key| !is_unarmed(key)).is_some() {}
        let is_needed = !waits.unarmed.is_empty() && !waits.has_signal_in_hand
            || !waits.is_empty() && waits.oldest_message().is_none();
        if !is_needed || self.unsaved.has_used_mail() {
            return None;
        }
        waits.arming = std::mem::take(&mut waits.unarmed);
        waits.news = None;
        Some(waits.names().map(Arc::from).collect())
    }

    pub fn hear(&mut self, now: DbTime, mail: HashMap<Arc<str>, Mail>) {
        self.waits.news = Some((now, mail));
        for key in std::mem::take(&mut self.waits.arming) {
            let call = self.call_mut(&key);
            let Some(call) = call.filter(|call| call.phase == Phase::Unarmed) else { continue };
            let (due_at, retry) = (call.limit.map(|limit| limit.time(now)), call.retry.take());
            // The next attempt may be transactional, and supersede this entry in a commit of its own.
            let is_retry = retry.is_some();
            let mut entry = retry.map_or_else(|| self.next_entry(&key, Stage::Open, None), |retry| *retry);
            entry.detail.due_at = due_at;
            self.advance(entry, None, None);
            if is_retry {
                self.unsaved.hold_back_steps();
            }
        }
    }

    /// The mail may have changed, or a timer may be due.
    pub fn forget_news(&mut self) {
        self.waits.forget_news();
    }

    /// How long after the last reading of the clock the first timer is due.
    pub fn time_to_first_timer(&self) -> Option<Duration> {
        Some(self.waits.timers.first()?.0.since(self.waits.news.as_ref()?.0))
    }

    /// When the workflow must run again even without mail.
    pub fn wake_at(&self) -> DbTime {
        self.waits.timers.first().map_or(DbTime::NEVER, |(time, _)| *time)
    }

    /// Whether the code awaits anything that a later run can bring about.
    pub fn is_waiting(&self) -> bool {
        let mut calls = self.slots.values().filter_map(|slot| slot.call.as_ref());
        calls.any(|call| call.phase == Phase::Waiting && call.kind != StepKind::Deadline)
    }

    pub fn has_open_children(&self) -> bool {
        !self.waits.children.is_empty()
    }

    /// Cancels the children that have not ended. Their ends still come as mail.
    pub fn abandon_children(&mut self) {
        if !std::mem::replace(&mut self.waits.has_abandoned_children, true) {
            self.unsaved.abandon(self.waits.children.keys().copied());
        }
    }
}
