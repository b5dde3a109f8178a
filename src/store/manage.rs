//! What operators and applications can do to stored jobs. Each action is decided on a locked row.

use std::collections::{BTreeMap, HashSet};

use chrono::{DateTime, Utc};
use diesel::QueryResult;

use super::links::{self, Ending, Linked};
use super::nudges::{NudgeKind, Nudges};
use super::session::Session;
use super::sql::values;
use super::{
    Access, JobFilter, JobState, Search, State, Store, Ticket, Via, acquire, insert, inspect, unique,
};
use crate::error::{Error, Result};
use crate::job::{Due, JobId, QueueName, ValidJob};
use crate::time::DbTime;

/// How many jobs of a filter are changed in one step.
const BATCH: usize = 900;

/// A change to a stored job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Makes a scheduled job due now.
    RunNow,
    /// Gives a job that has not started another due time.
    Reschedule(DateTime<Utc>),
    /// Changes an unfinished job's priority.
    SetPriority(i32),
    /// Sets how many attempts count as spent, for a job that is not running. 0 gives it all of them again.
    SetAttempts(u32),
    /// Ends an unfinished job or a persistent timer. A running handler is told to stop, and its transaction is refused.
    Cancel,
    /// Holds back a job that has not started, or a persistent timer between its firings.
    Suspend,
    /// Lets a suspended job go on.
    Resume,
    /// Runs a dead letter again, under its id and with all of its attempts.
    Revive,
    /// Throws away a dead letter, or a piece of history.
    Delete,
}

/// A locked row.
struct Subject {
    linked: Linked,
    state: i64,
    visible: JobState,
    due_at: DbTime,
    is_timer: bool,
    is_task: bool,
    is_schedulers: bool,
    has_key: bool,
}

/// New values for a row. Rows that get the same share a statement.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Edit {
    state: Option<i64>,
    due_at: Option<DbTime>,
    priority: Option<i32>,
    attempts: Option<u32>,
}

impl Store {
    /// Applies an action to the jobs of a filter, except one. It returns how many it changed, and why it left one alone.
    pub fn apply(
        &self,
        via: &mut Via<'_>,
        filter: &JobFilter,
        action: Action,
        except: Option<JobId>,
    ) -> Result<(u64, Option<Error>)> {
        let (mut changed, mut refusal, mut after) = (0, None, None);
        // A job that gets a later time, by the action or by failing again, comes round once more.
        let mut moved = HashSet::new();
        loop {
            let look = |via: &mut Via<'_>| {
                let search = Search { filter: filter.clone(), tasks: None, after, limit: BATCH };
                self.read(via, move |session| search.run(session))
            };
            let mut found = look(via)?;
            // MySQL's snapshot may be too old to show a job, and a locking search would hold up every enqueue.
            if self.dialect.locks_gaps() && matches!(via, Via::Caller(_)) {
                found.extend(look(&mut Via::Engine)?);
                found.sort_by(|a, b| filter.compare(a.0, b.0));
                found.dedup_by_key(|(_, ticket)| ticket.id);
                found.truncate(BATCH);
            }
            let is_last = found.len() < BATCH;
            after = found.last().map(|(bookmark, _)| *bookmark);
            let is_new = |ticket: &Ticket| {
                Some(ticket.id) != except
                    && (matches!(action, Action::Cancel | Action::Delete) || moved.insert(ticket.id))
            };
            let tickets: Vec<_> = found.into_iter().map(|(_, ticket)| ticket).filter(is_new).collect();
            if !tickets.is_empty() {
                let states = filter.state;
                let results =
                    self.run(via, Access::Write, move |session| apply(session, &tickets, states, action))?;
                changed += results.iter().filter(|result| result.is_ok()).count() as u64;
                refusal = refusal.or(results.into_iter().find_map(Result::err));
            }
            if is_last {
                return Ok((changed, refusal));
            }
        }
    }
}

fn lock(session: &mut Session<'_>, tickets: &[Ticket], now: DbTime) -> QueryResult<Vec<Subject>> {
    let select = session
        .sql(Linked::COLUMNS, [])
        .push(", state, due_at, series IS NOT NULL, priority, exclusive_key IS NOT NULL, queue, ", []);
    let select = inspect::push_visible_state(select, now).push(" FROM {jobs} {by_key} WHERE ", []);
    session.rows(session.dialect.push_keys(select, tickets).push(" ORDER BY {key} {for_update}", []), |row| {
        let is_timer = row.int(7)? != 0;
        Ok(Subject {
            linked: Linked::read(row)?,
            state: row.int(5)?,
            due_at: row.time(6)?,
            is_timer,
            is_task: is_timer && row.int(8)? == 1,
            has_key: row.int(9)? != 0,
            is_schedulers: QueueName::stored(row.text(10)).scheduler().is_some(),
            visible: JobState::read(row, 11)?,
        })
    })
}

/// One result for each row that still exists and is still in the wanted state.
fn apply(
    session: &mut Session<'_>,
    tickets: &[Ticket],
    wanted: Option<JobState>,
    action: Action,
) -> QueryResult<Vec<Result<()>>> {
    let now = acquire::clock(session)?;
    let mut subjects = lock(session, tickets, now)?;
    subjects.retain(|subject| wanted.is_none_or(|wanted| wanted == subject.visible));
    // A dead letter that is thrown away must fail even a join that has yet to mark it.
    for subject in subjects.iter_mut().filter(|subject| subject.visible == JobState::Dead) {
        subject.linked.flags |= links::JOIN_MEMBER;
    }
    let (mut results, mut nudges) = (Vec::new(), Nudges::default());
    let (mut edits, mut ended, mut stopped) = (BTreeMap::<Edit, Vec<_>>::new(), Vec::new(), Vec::new());
    for subject in &subjects {
        let (ticket, result) = (subject.linked.ticket, subject.admits(action));
        let result =
            if result.is_ok() && action == Action::Revive { retake_keys(session, subject)? } else { result };
        let unchanged = Edit::default();
        match action {
            _ if result.is_err() => {}
            Action::Cancel if subject.visible == JobState::Running => stopped.push(ticket),
            Action::Cancel | Action::Delete => ended.push(&subject.linked),
            _ => {
                let edit = match action {
                    Action::RunNow => subject.placed(now, now, &mut nudges),
                    Action::Reschedule(at) if subject.visible == JobState::Suspended => {
                        Edit { due_at: Some(DbTime::at_or_after(at)), ..unchanged }
                    }
                    Action::Reschedule(at) => subject.placed(DbTime::at_or_after(at), now, &mut nudges),
                    Action::Resume => subject.placed(subject.due_at, now, &mut nudges).keeping_due_time(),
                    Action::Revive => Edit { attempts: Some(0), ..subject.placed(now, now, &mut nudges) },
                    Action::SetPriority(priority) => Edit { priority: Some(priority), ..unchanged },
                    Action::SetAttempts(attempts) => {
                        Edit { attempts: Some(attempts.min(i32::MAX as u32)), ..unchanged }
                    }
                    _ => {
                        subject.linked.exclusive_key().into_iter().for_each(|key| nudges.key(key, Due::Now));
                        Edit { state: Some(State::Suspended as i64), ..unchanged }
                    }
                };
                edits.entry(edit).or_default().push(ticket);
            }
        }
        results.push(result);
    }
    edits.into_iter().try_for_each(|(edit, tickets)| write(session, edit, &tickets))?;
    // The lock and version stay, so the job keeps its key and its slot until its handler has stopped.
    session.execute_on(&stopped, |session| {
        session.sql("UPDATE {jobs} {by_key} SET flags = flags | ? WHERE ", values![links::CANCELLED])
    })?;
    // Its unique key goes at once, or a new job would be taken for this one and lost with it.
    links::drop_keys(session, &stopped, "kind = 0")?;
    links::end(
        session,
        &ended,
        if action == Action::Cancel { Ending::Cancelled } else { Ending::Discarded },
    )?;
    nudges.leave(session).map(|()| results)
}

impl Edit {
    fn keeping_due_time(self) -> Self {
        Self { due_at: None, ..self }
    }
}

impl Subject {
    fn admits(&self, action: Action) -> Result<()> {
        use JobState::*;
        let has_own_call =
            self.is_task || self.is_timer && !matches!(action, Action::Suspend | Action::Resume);
        let fits = match (action, self.visible) {
            (Action::Revive, state) => state == Dead,
            (Action::Delete, state) => matches!(state, Dead | Finished | Cancelled),
            (_, Dead | Finished | Cancelled) => false,
            (Action::Cancel, _) => !self.is_task,
            _ if has_own_call => false,
            (Action::SetPriority(_), _) => true,
            (_, Running) => false,
            (Action::RunNow, state) => state == Scheduled && self.state != State::Joining as i64,
            (Action::Resume, state) => state == Suspended,
            (Action::Suspend, state) => state != Suspended,
            (Action::SetAttempts(_) | Action::Reschedule(_), _) => true,
        };
        let id = self.linked.ticket.id;
        match fits {
            true => Ok(()),
            false if has_own_call && self.visible != Dead => {
                Err(Error::Conflict(format!("{id} is a timer or a task, which have calls of their own")))
            }
            false => Err(Error::WrongState { id, state: self.visible }),
        }
    }

    /// Where the job goes to be due at this time: back behind its join or its key, if it has not passed them.
    fn placed(&self, due_at: DbTime, now: DbTime, nudges: &mut Nudges) -> Edit {
        let links = self.linked.links.as_deref();
        let is_in = |states: &[State]| states.iter().any(|&state| state as i64 == self.state);
        let holds_key = self.has_key && is_in(&[State::Async, State::Timer, State::Dead]);
        let state = match self.linked.exclusive_key() {
            _ if self.is_schedulers => State::Service,
            _ if links.is_some_and(|links| links.is_join)
                && !holds_key
                && is_in(&[State::Joining, State::Suspended, State::Dead]) =>
            {
                nudges.add(NudgeKind::Unmarked, self.linked.ticket.id, Due::Now, None);
                State::Joining
            }
            Some(key) if !(holds_key && (due_at <= now || links.is_some_and(|links| links.is_strict))) => {
                nudges.step_aside(key, Due::At(due_at.to_utc()));
                State::Waiting
            }
            _ if due_at > now => State::Timer,
            _ => State::Async,
        };
        Edit { state: Some(state as i64), due_at: Some(due_at), ..Edit::default() }
    }
}

/// A dead letter has given up its keys, unless its order is strict.
fn retake_keys(session: &mut Session<'_>, subject: &Subject) -> QueryResult<Result<()>> {
    let id = subject.linked.ticket.id;
    if let Some(key) = subject.linked.links.as_ref().and_then(|links| links.unique.as_ref()) {
        let holder = unique::take(session, [(key.to_string(), id)].into())?[key.as_str()];
        if holder != id {
            return Ok(Err(Error::Conflict(format!(
                "the job {id} cannot be revived, because the job {holder} has its unique key"
            ))));
        }
    }
    if let Some(key) = subject.linked.exclusive_key() {
        session.execute(session.sql("UPDATE {jobs} SET exclusive_key = ? WHERE id = ?", values![key, id]))?;
    }
    Ok(Ok(()))
}

fn write(session: &mut Session<'_>, edit: Edit, tickets: &[Ticket]) -> QueryResult<()> {
    let Edit { state, due_at, priority, attempts } = edit;
    let values = [
        (", state = ?", state),
        (", due_at = ?", due_at.map(|time| time.0)),
        (", priority = ?", priority.map(Into::into)),
        (", attempts = ?", attempts.map(Into::into)),
    ];
    // A priority may change under a running job. Anything else ends a lock that has expired, so that it is not renewed.
    let lock = if priority.is_some() {
        "version = version"
    } else {
        "version = version + 1, owner = {nobody}, locked_until = 0"
    };
    session.execute_on(tickets, |session| {
        let update = session.sql("UPDATE {jobs} {by_key} SET ", []).push(lock, []);
        let update = values.iter().fold(update, |sql, (set, value)| {
            value.iter().fold(sql, |sql, &value| sql.push(set, values![value]))
        });
        update.push(" WHERE ", [])
    })?;
    Ok(())
}

/// Gives a job that has not started the payload, priority, retry policy and due time of a new one. Its keys stay.
pub(super) fn replace(session: &mut Session<'_>, id: JobId, job: &ValidJob) -> QueryResult<()> {
    // A lock on a running job's row would keep its owner from renewing and finishing it.
    let is_running = session.sql("SELECT 1 FROM {jobs} WHERE id = ? AND locked_until > {now}", values![id]);
    if session.optional_row(is_running, |_| Ok(()))?.is_some() {
        return Ok(());
    }
    let sql = session.sql("SELECT id, seq, version FROM {jobs} WHERE id = ? {latest}", values![id]);
    let Some(ticket) = session.optional_row(sql, |row| acquire::read_ticket(row, 0))? else { return Ok(()) };
    let now = acquire::clock(session)?;
    let subjects = lock(session, &[ticket], now)?;
    let Some(subject) = subjects.iter().find(|subject| subject.admits(Action::SetAttempts(0)).is_ok()) else {
        return Ok(());
    };
    let (mut nudges, due) = (Nudges::default(), insert::due_time(job.due));
    let due_at = DbTime(due.micros + if due.from_now { now.0 } else { 0 });
    let edit = match subject.visible {
        JobState::Suspended => Edit { due_at: Some(due_at), ..Edit::default() },
        _ => subject.placed(due_at, now, &mut nudges),
    };
    write(session, Edit { attempts: Some(0), ..edit }, &[ticket])?;
    session.execute(session.sql(
        "UPDATE {jobs} SET job_type = ?, queue = ?, priority = ?, retry = ?, metadata = ?, payload = ?, crashes = 0 WHERE id = ?",
        values![
            job.job_type.as_str(),
            job.queue.as_str(),
            job.priority,
            job.retry.as_deref(), job.metadata.as_deref(),
            job.payload.as_str(),
            id
        ],
    ))?;
    nudges.leave(session)
}
