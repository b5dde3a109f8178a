//! The operations of a game that are about workflows, and the comparison of their tables.

pub(super) mod expected;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::expected::{SideTables, open_children};
use super::expected::{End, Spec};
use super::moves::new_job;
use super::{Claimed, Game, OWNERS};
use crate::job::{Address, JobId, Signal};
use crate::model::{
    Checkpoint, Detail, Entry, LockToken, Ordinal, Record, RunOutcome, Stage, StepKey, StepKind, Write,
    WriteResult,
};
use crate::store::Via;
use crate::store::conn::Conn;
use crate::store::pool::{Access, Caller};
use crate::store::rows::{read, steps};

impl Game {
    /// A new entry, whose name tells it from all others.
    fn record(&mut self, token: LockToken, stage: Stage, child: Option<JobId>) -> Record {
        self.entries += 1;
        let key = StepKey { name: self.entries.to_string().into(), occurrence: 1 };
        let kind = if child.is_some() { StepKind::Job } else { StepKind::Step };
        let (ordinal, detail) =
            (Ordinal(Ordinal::under(token).0 + self.entries), Detail { child, ..Detail::default() });
        Record {
            entry: Entry { ordinal, detail, ..Entry::new(key, kind, stage, None) },
            supersedes: None,
            child: None,
        }
    }

    /// A checkpoint that only appends, which may share a group with any other writes.
    pub(super) fn plain_checkpoint(&mut self, token: LockToken) -> Checkpoint {
        Checkpoint { records: vec![self.record(token, Stage::Done, None)], ..Checkpoint::default() }
    }

    pub(super) fn play_workflow(&mut self) {
        let claim = self.some_claim().filter(|claim| self.may_be_workflow(claim));
        match (self.random.u8(..12), claim) {
            (0..3, Some(claim)) => self.start_child(claim),
            (3..5, Some(claim)) => self.receive_from_child(claim),
            (5, Some(claim)) => self.step_in_transaction(claim),
            (6, Some(claim)) => {
                let afresh = RunOutcome::Afresh(format!("[{}]", self.expected.step).into());
                self.write_all(
                    claim.owner,
                    vec![(claim.token, (Write::End(afresh, None), Some(End::Afresh)))],
                );
            }
            (7, _) => self.restart(),
            (8..10, _) => self.deliver_mail(),
            _ => self.signal(),
        }
    }

    /// The rows of the timer service never run as workflows.
    pub(super) fn may_be_workflow(&self, claim: &Claimed) -> bool {
        self.expected.jobs.get(&claim.token.id).is_none_or(|job| job.spec.queue != super::SCHEDULER_QUEUE)
            && claim.plan.is_none()
    }

    /// Says whether the fence let the checkpoint through.
    fn save(&mut self, Claimed { owner, token, .. }: Claimed, checkpoint: Checkpoint) -> bool {
        let writes = vec![(token, Write::Checkpoint(Arc::new(checkpoint)))];
        let write =
            || self.stores[owner].write(writes.clone(), Default::default()).unwrap().write_results.remove(0);
        assert_eq!(write(), self.expected_result(owner, token, &writes[0].1));
        // A repeat, as after a lost answer, must change nothing.
        let is_current = self.is_current(owner, token);
        assert_eq!(write().is_written(), is_current);
        is_current
    }

    pub(super) fn expected_result(&self, owner: usize, token: LockToken, write: &Write) -> WriteResult {
        match (self.expected.jobs.get(&token.id).filter(|_| self.is_current(owner, token)), write) {
            (None, _) => WriteResult::Lost,
            (Some(job), Write::Start { .. }) if job.is_cancelled && !job.flow.has_history => {
                WriteResult::Lost
            }
            (Some(job), Write::Checkpoint(_)) if job.is_cancelled => WriteResult::WrittenAndCancelled,
            _ => WriteResult::Written,
        }
    }

    fn start_child(&mut self, claim: Claimed) {
        let (id, spec) = (claim.token.id, self.some_spec(0));
        let spec = Spec { unique: spec.unique.map(|(key, _)| (key, false)), parent: Some(id), ..spec };
        let mut child = new_job(&spec).into_valid().unwrap();
        child.inherit(None);
        child.links.get_or_insert_default().workflow = Some(id);
        let (child_id, record) = (child.id, self.record(claim.token, Stage::Open, Some(child.id)));
        if self.save(
            claim,
            Checkpoint {
                records: vec![Record { child: Some(child.into()), ..record }],
                ..Checkpoint::default()
            },
        ) {
            self.expected.append(id, Some((child_id, spec)));
            self.ids.push(child_id);
            self.note("child");
        }
    }

    /// Ends the step of an open child as a fatal failure. That takes the child's message, or else cancels the child.
    fn receive_from_child(&mut self, claim: Claimed) {
        let (id, store) = (claim.token.id, &self.stores[claim.owner]);
        let history = store.history(id, Ordinal::default()).unwrap();
        let Some(open) =
            history.iter().find(|entry| entry.stage == Stage::Open && entry.detail.child.is_some())
        else {
            return;
        };
        let (child, mail) = (open.detail.child, store.mail(id, vec!["".into()]).unwrap().1);
        let consumed =
            Vec::from_iter(mail[""].messages.iter().filter(|it| Some(it.child) == child).map(|it| it.id));
        let abandoned = Vec::from_iter(child.filter(|_| consumed.is_empty() && self.random.bool()));
        let record =
            Record { supersedes: Some(open.ordinal), ..self.record(claim.token, Stage::Failed, child) };
        let (fatal, records) = (vec![record.entry.ordinal], vec![record]);
        if self.save(
            claim,
            Checkpoint { records, consumed, abandoned: abandoned.clone(), fatal, ..Checkpoint::default() },
        ) {
            let history = self.expected.side.histories.get_mut(&id).unwrap();
            assert_eq!(open_children(history).first(), child.as_ref());
            history.retain(|entry| entry.1 != child);
            history.push((Stage::Fatal, child));
            self.expected.side.mail.entry(id).or_default().retain(|&sender| sender != child);
            self.expected.abandon(abandoned);
        }
    }

    /// One step, or several that share the transaction. It commits only if it can record all of them.
    fn step_in_transaction(&mut self, first @ Claimed { owner, .. }: Claimed) {
        let others: Vec<_> = (0..self.pick([0, 9])).filter_map(|_| self.some_claim()).collect();
        let members = others.into_iter().filter(|it| it.owner == owner && self.may_be_workflow(it));
        let tokens = BTreeMap::from_iter(members.chain([first]).map(|it| (it.token.id, it.token)));
        let (mut writes, mut may_commit) = (Vec::new(), true);
        for &token in tokens.values() {
            let yields_to_cancellation = self.random.bool();
            let checkpoint = Checkpoint { yields_to_cancellation, ..self.plain_checkpoint(token) };
            writes.push((token, Write::Checkpoint(checkpoint.into())));
            may_commit &= self.is_current(owner, token)
                && !(yields_to_cancellation && self.expected.jobs[&token.id].is_cancelled);
        }
        let ended = self.stores[owner].transaction(None, &|| false, |_| Ok::<_, ()>(()), |()| writes);
        assert_eq!(ended.unwrap().unwrap().is_ok(), may_commit);
        if may_commit {
            tokens.keys().for_each(|&id| self.expected.append(id, None));
            self.note(if tokens.len() > 1 { "shared step" } else { "step" });
        }
    }

    /// Mostly a workflow.
    fn some_workflow(&mut self) -> Option<JobId> {
        let workflows: Vec<_> =
            self.expected.jobs.iter().filter(|(_, job)| job.flow.has_history).map(|(&id, _)| id).collect();
        self.random.choice(workflows).filter(|_| self.random.u8(..4) > 0).or_else(|| self.some_id())
    }

    fn signal(&mut self) {
        let Some(id) = self.some_workflow() else { return };
        let key = self.random.choice([None, Some("a"), Some("b")]).flatten();
        let signal = key.into_iter().fold(Signal::new("name", 0), Signal::once).0.unwrap();
        let sent = self.stores[self.random.usize(..OWNERS)].signal(&mut Via::Engine, Address::Id(id), signal);
        assert_eq!(sent.ok(), self.expected.signal(id, key));
    }

    fn restart(&mut self) {
        let Some(id) = self.some_workflow() else { return };
        let history = self.stores[0].history(id, Ordinal::default()).unwrap();
        let named = history.iter().enumerate().filter(|(_, entry)| entry.kind != StepKind::Restart);
        let step = self.random.choice(Vec::from_iter(named)).filter(|_| self.random.bool());
        let result = self.stores[0].restart(id, step.map(|(_, entry)| (entry.key.name.to_string(), None)));
        assert_eq!(
            result.is_ok(),
            self.expected.restart(id, step.map_or(0, |(place, _)| place)),
            "{result:?}"
        );
        result.into_iter().for_each(|()| self.note("restarted"));
    }

    /// The resolver's other rounds leave the mail alone, so that the model can tell what each round has done.
    pub(super) fn hold_back_mail(&self) {
        self.execute("UPDATE {nudges} SET due_at = {NEVER} WHERE kind > 3".to_owned());
    }

    pub(super) fn deliver_mail(&mut self) {
        loop {
            self.resolve_fully();
            self.compare();
            if self.expected.mail_rechecks.is_empty() {
                return self.compare_side_tables();
            }
            let parked = |game: &Self| game.expected.jobs.values().filter(|job| job.flow.is_parked).count();
            let parked_before = parked(self);
            self.execute("UPDATE {nudges} SET due_at = 1 WHERE kind > 3".to_owned());
            self.stores[0].resolve().unwrap();
            self.expected.deliver_mail();
            self.compare();
            (parked(self)..parked_before).for_each(|_| self.note("woken"));
        }
    }

    fn compare_side_tables(&mut self) {
        let read_all = |conn: &mut Conn<'_>| {
            let mut side = SideTables::default();
            let select = "SELECT ordinal, name, occurrence, kind, stage, detail, recorded_at, NULL, job_id FROM {steps} ORDER BY ordinal";
            conn.rows(conn.sql(select, []), |row| {
                let (entry, _) = steps::read(row)?;
                side.histories.entry(JobId(row.id(8)?)).or_default().push((entry.stage, entry.detail.child));
                Ok(())
            })?;
            conn.rows(conn.sql("SELECT job_id, child FROM {messages}", []), |row| {
                let child = Some(JobId(row.id(1)?)).filter(|&child| child != JobId::NONE);
                side.mail.entry(JobId(row.id(0)?)).or_default().push(child);
                Ok(())
            })?;
            let keys = conn.rows(conn.sql("SELECT job_id, name FROM {signal_keys}", []), |row| {
                Ok((JobId(row.id(0)?), row.text(1)))
            })?;
            let results = conn.rows(conn.sql("SELECT job_id, state FROM {results}", []), |row| {
                Ok((JobId(row.id(0)?), read::state(row, 1)?))
            })?;
            Ok(SideTables {
                signal_keys: keys.into_iter().collect(),
                results: results.into_iter().collect(),
                ..side
            })
        };
        let mut stored = self.stores[0].call(Caller::Client, Access::Read, read_all).unwrap();
        for side in [&mut stored, &mut self.expected.side] {
            side.mail.values_mut().for_each(|mail| mail.sort());
            side.mail.retain(|_, mail| !mail.is_empty());
            side.histories.retain(|_, history| !history.is_empty());
        }
        assert_eq!(stored, self.expected.side, "step {}", self.expected.step);
    }
}
