//! What the tables should hold of results and workflows. Like the rest of the model, it must not call `transition`.

use std::collections::{BTreeMap, BTreeSet};

use crate::job::JobId;
use crate::model::{Action, JobState, Stage, State};
use crate::store::model_test::expected::{Expected, Spec};

/// The due hour of a workflow that waits without a time limit.
pub const NEVER: u32 = u32::MAX;

/// The parts of a job's row that are about results and workflows.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Flow {
    pub keeps_result: bool,
    pub has_history: bool,
    pub is_parked: bool,
    pub is_notified: bool,
    pub has_mail: bool,
}

/// An entry's stage, and its child.
pub type Recorded = (Stage, Option<JobId>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SideTables {
    pub histories: BTreeMap<JobId, Vec<Recorded>>,
    /// For each message, the child that has sent it, or `None` for a signal.
    pub mail: BTreeMap<JobId, Vec<Option<JobId>>>,
    pub signal_keys: BTreeSet<(JobId, String)>,
    pub results: BTreeMap<JobId, State>,
}

impl Expected {
    /// Says whether the signal is stored, or `None` if its sender is told that the workflow has ended.
    pub fn signal(&mut self, id: JobId, key: Option<&str>) -> Option<bool> {
        self.jobs.get(&id).filter(|job| !job.is_over() && !job.is_cancelled && job.spec.firings.is_none())?;
        let is_first = key.is_none_or(|key| self.side.signal_keys.insert((id, key.to_owned())));
        self.side.mail.entry(id).or_default().extend(is_first.then_some(None));
        self.mail_rechecks.insert(id);
        Some(is_first)
    }

    /// Passes a job's end to whoever waits for it.
    pub fn report(&mut self, id: JobId, state: State) {
        let (keeps_result, parent) = (self.jobs[&id].flow.keeps_result, self.jobs[&id].spec.parent);
        self.side.results.extend(keeps_result.then_some((id, state)));
        parent.into_iter().for_each(|parent| self.tell_parent(parent, id));
    }

    fn tell_parent(&mut self, parent: JobId, child: JobId) {
        self.side.mail.entry(parent).or_default().push(Some(child));
        self.mail_rechecks.insert(parent);
    }

    pub fn append(&mut self, id: JobId, child: Option<(JobId, Spec)>) {
        let flow = &mut self.job(id).flow;
        (flow.has_history, flow.has_mail) = (true, flow.has_mail || child.is_some());
        let entry = child.as_ref().map_or((Stage::Done, None), |(child, _)| (Stage::Open, Some(*child)));
        self.side.histories.entry(id).or_default().push(entry);
        if let Some((child, spec)) = child
            && self.enqueue(child, spec) != child
        {
            self.tell_parent(id, child);
        }
    }

    pub fn abandon(&mut self, children: impl IntoIterator<Item = JobId>) {
        for child in children {
            if self.jobs.get(&child).is_some_and(|job| !job.is_cancelled) {
                self.act(child, Action::Cancel, 0);
            }
        }
    }

    /// Forgets a history from the entry at this place on.
    pub fn rewind(&mut self, id: JobId, from: usize) {
        let history = self.side.histories.entry(id).or_default();
        let forgotten = history.split_off(from);
        history.push((Stage::Done, None));
        self.abandon(open_children(&forgotten));
    }

    /// Says whether the restart fits.
    pub fn restart(&mut self, id: JobId, from: usize) -> bool {
        let (hour, now) = (self.hour, self.in_hours(0));
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.flow.has_history && !job.is_cancelled) else {
            return false;
        };
        match job.visible(hour) {
            JobState::Running | JobState::Finished | JobState::Cancelled => return false,
            JobState::Dead => {
                if !self.revive_row(id) {
                    return false;
                }
                self.rewind(id, from);
                self.reopen_steps(id);
            }
            _ => {
                job.take_lock_away();
                (job.attempts, job.due, job.flow.is_parked) = (0, now, false);
                self.place(id);
                self.rewind(id, from);
            }
        }
        true
    }

    /// A fatal step opens again, unless it has a child of which no news can come.
    pub fn reopen_steps(&mut self, id: JobId) {
        let (mut kept, mut reopened) = (Vec::new(), Vec::new());
        for (stage, child) in self.side.histories.get(&id).cloned().unwrap_or_default() {
            let reopens = stage == Stage::Fatal && child.is_none_or(|child| self.expect_news(id, child));
            if reopens { reopened.push((Stage::Open, child)) } else { kept.push((stage, child)) }
        }
        self.side.histories.insert(id, [kept, reopened].concat());
    }

    fn expect_news(&mut self, parent: JobId, child: JobId) -> bool {
        self.act(child, Action::Revive, 0);
        let mail = self.side.mail.entry(parent).or_default();
        let is_active = self.jobs.get(&child).is_some_and(|job| !job.is_over());
        mail.retain(|&sender| !(is_active && sender == Some(child)));
        is_active || mail.contains(&Some(child))
    }

    /// One round of the resolver, for the rechecks of mail.
    pub fn deliver_mail(&mut self) {
        let (ids, now) = (std::mem::take(&mut self.mail_rechecks), self.in_hours(0));
        let is_active = |id: &JobId| self.jobs.get(id).is_some_and(|job| !State::ENDED.contains(&job.state));
        let (active, ended): (Vec<_>, Vec<_>) = ids.into_iter().partition(is_active);
        for id in active {
            let job = self.job(id);
            job.flow.has_mail = true;
            if job.lock.is_some() {
                job.flow.is_notified = true;
            } else if std::mem::take(&mut job.flow.is_parked) {
                job.take_lock_away();
                job.due = if job.due.0 > now.0 { now } else { job.due };
                if job.state != State::Suspended {
                    self.place(id);
                }
            }
        }
        let forgotten: Vec<_> = ended.iter().filter(|id| !self.jobs.contains_key(id)).collect();
        let histories = ended.iter().filter_map(|id| self.side.histories.get(id));
        self.abandon(BTreeSet::from_iter(histories.flat_map(|history| open_children(history))));
        self.side.mail.retain(|id, _| !ended.contains(id));
        self.side.signal_keys.retain(|(id, _)| !ended.contains(id));
        self.side.histories.retain(|id, _| !forgotten.contains(&id) || self.side.results.contains_key(id));
    }

    /// Follows the end of a job, or the deletion of its row.
    pub fn tidy_up(&mut self, id: JobId, flow: Flow, is_deleted: bool) {
        if flow.has_mail || flow.has_history && is_deleted {
            self.mail_rechecks.insert(id);
        }
    }

    pub fn expire_results(&mut self) {
        for id in std::mem::take(&mut self.side.results).into_keys() {
            match self.jobs.get(&id) {
                Some(job) => self.mail_rechecks.extend(job.flow.has_history.then_some(id)),
                None => _ = self.side.histories.remove(&id),
            }
        }
    }
}

pub fn open_children(history: &[Recorded]) -> Vec<JobId> {
    history.iter().filter(|(stage, _)| *stage == Stage::Open).filter_map(|(_, child)| *child).collect()
}
