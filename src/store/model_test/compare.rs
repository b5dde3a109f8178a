//! Compares the tables with the model.

use std::collections::BTreeMap;

use super::Game;
use super::moves::HOUR;
use super::support::audit;
use super::workflows::expected::{Flow, NEVER};
use crate::job::{Failure, InstanceId, JobId};
use crate::model::{Action, Flags, JobFilter, JobState, State};
use crate::store::Via;
use crate::store::conn::Conn;
use crate::store::pool::{Access, Caller};
use crate::store::rows::{jobs, read};
use crate::time::{DbTime, micros};

/// Every column that the state machine sets. Times are in hours from now.
#[derive(Debug, PartialEq)]
struct Columns {
    state: State,
    visible: JobState,
    due_in: u32,
    /// The owner, and the hours that its lock has left.
    lock: Option<(InstanceId, u32)>,
    version: i64,
    priority: i32,
    attempts: u32,
    crashes: u32,
    errors: usize,
    has_key: bool,
    is_cancelled: bool,
    flow: Flow,
    queue: String,
    tenant: Option<String>,
    payload: String,
}

impl Game {
    pub(super) fn compare(&mut self) {
        let stored = self.stored();
        self.follow_the_resolver(&stored);
        let hour = self.expected.hour;
        for (id, job) in &self.expected.jobs {
            let expected = Columns {
                state: job.state,
                visible: job.visible(hour),
                due_in: if job.due.0 == NEVER { NEVER } else { job.due.0.saturating_sub(hour) },
                lock: job
                    .lock
                    .map(|lock| (self.stores[lock.owner].instance(), lock.ends.saturating_sub(hour))),
                version: job.version,
                priority: job.spec.priority,
                attempts: job.attempts,
                crashes: job.crashes,
                errors: job.errors,
                has_key: job.has_key,
                is_cancelled: job.is_cancelled,
                flow: job.flow,
                tenant: job.spec.tenant.map(String::from),
                queue: job.spec.queue.clone(),
                payload: job.spec.payload.clone(),
            };
            assert_eq!(stored.get(id), Some(&expected), "step {}, job {id}: {job:?}", self.expected.step);
        }
        assert_eq!(stored.len(), self.expected.jobs.len(), "the table has jobs that should be gone");
        if self.expected.step.is_multiple_of(50) {
            self.compare_visible_states();
            self.audit();
        }
    }

    /// Takes over what the store does in its own time, after checking that it was allowed to. Keys come before joins,
    /// as they do in a round of the resolver.
    fn follow_the_resolver(&mut self, stored: &BTreeMap<JobId, Columns>) {
        let left = |game: &Self, state| -> Vec<_> {
            let has_left = |id: &&JobId| game.expected.jobs.get(id).is_some_and(|job| job.state == state);
            stored.iter().filter(|(id, row)| has_left(id) && row.state != state).collect()
        };
        for (&id, _) in State::PROMOTED.map(|state| left(self, state)).concat() {
            self.expected.promote(id);
            self.note("promoted");
        }
        for (&id, _) in left(self, State::Waiting) {
            self.expected.grant(id);
            self.note("granted");
        }
        // A join can die of another's death in the same round, and a member is always older than its join.
        for (&id, row) in left(self, State::Joining) {
            self.expected.settle(id, row.state == State::Dead);
            self.note(if row.state == State::Dead { "doomed" } else { "joined" });
        }
        for (&id, row) in stored {
            let unnamed = &mut self.expected.unnamed;
            let fits = unnamed.iter().position(|(spec, _)| spec.payload == row.payload);
            let Some(place) = fits.filter(|_| !self.expected.jobs.contains_key(&id)) else { continue };
            let (spec, death) = unnamed.remove(place);
            self.expected.insert(id, spec, None);
            self.ids.push(id);
            if let (Some(job), Some((attempts, errors))) = (self.expected.jobs.get_mut(&id), death) {
                (job.state, job.attempts, job.errors) = (State::Dead, attempts, errors);
            }
        }
        assert!(self.expected.unnamed.is_empty(), "the store did not make {:?}", self.expected.unnamed);
    }

    fn stored(&self) -> BTreeMap<JobId, Columns> {
        let read_all = self.stores[0].call(Caller::Client, Access::Read, |conn| {
            let now = DbTime::now();
            let hours = |time: DbTime| ((time.0 - now.0) as f64 / micros(HOUR) as f64).round() as u32;
            let select =
                "SELECT id, state, due_at, locked_until, owner, lock_version, priority, attempts, crashes,
                {raw}errors{/raw}, exclusive_key IS NOT NULL, flags, queue, payload, tenant, ";
            let sql = read::push_visible_state(conn.sql(select, []), now).push(" FROM {jobs}", []);
            conn.rows(sql, |row| {
                let (locked_until, owner) = (row.time(3)?, InstanceId(row.id(4)?));
                assert_eq!(locked_until.0 <= 0, owner.0.is_nil(), "a lock and its owner go together");
                let flags = read::flags(row, 11)?;
                let columns = Columns {
                    state: read::state(row, 1)?,
                    visible: read::visible_state(row, 15)?,
                    due_in: if row.time(2)? == DbTime::NEVER { NEVER } else { hours(row.time(2)?) },
                    lock: (locked_until.0 > 0).then(|| (owner, hours(locked_until))),
                    version: row.int(5)?,
                    priority: row.int(6)? as i32,
                    attempts: row.count(7)?,
                    crashes: row.count(8)?,
                    errors: Failure::parse_log(&row.text(9)).len(),
                    has_key: row.int(10)? != 0,
                    is_cancelled: flags.contains(Flags::CANCELLED),
                    flow: Flow {
                        keeps_result: flags.contains(Flags::KEEPS_RESULT),
                        has_history: flags.contains(Flags::HAS_HISTORY),
                        is_parked: flags.contains(Flags::PARKED),
                        is_notified: flags.contains(Flags::NOTIFIED),
                        has_mail: flags.contains(Flags::HAS_MAIL),
                    },
                    tenant: row.optional_text(14),
                    queue: row.text(12),
                    payload: row.text(13),
                };
                Ok((JobId(row.id(0)?), columns))
            })
        });
        read_all.unwrap().into_iter().collect()
    }

    /// The state that users see is worked out both in SQL, which `compare` checks, and in Rust.
    fn compare_visible_states(&self) {
        let ids: Vec<_> = self.expected.jobs.keys().copied().collect();
        for row in
            self.stores[0].call(Caller::Client, Access::Read, move |conn| jobs::by_ids(conn, &ids)).unwrap()
        {
            assert_eq!(row.visible_state(), self.expected.jobs[&row.token.id].visible(self.expected.hour));
        }
    }

    fn audit(&self) {
        let select = |query: &str| {
            let query = query.to_owned();
            let texts = move |conn: &mut Conn<'_>| conn.rows(conn.sql(&query, []), |row| Ok(row.text(0)));
            self.stores[0].call(Caller::Client, Access::Read, texts)
        };
        assert_eq!(audit::violations(self.dialect, "fusee_", true, select).unwrap(), [""; 0]);
    }

    /// Removes every job, after which no side table may have a row for any.
    pub(super) fn assert_nothing_is_left_behind(&mut self) {
        let store = &self.stores[0];
        store.declare_history(Default::default(), true).unwrap();
        for (&id, _) in self.expected.jobs.iter().filter(|(_, job)| job.spec.is_task) {
            store.delete_timer(&mut Via::Engine, id, true).unwrap();
        }
        self.shift_times(3);
        // Cancelling a member can make its join a dead letter, which can have a follow-up.
        for action in [Action::Terminate, Action::Delete].repeat(3) {
            self.execute("UPDATE {nudges} SET due_at = 1 WHERE kind > 3".to_owned());
            store.apply(&mut Via::Engine, &JobFilter::default(), action, None).unwrap();
            while store.resolve().unwrap().again_in.is_some_and(|delay| delay < HOUR / 2) {}
        }
        self.execute("UPDATE {results} SET expires_at = 1 WHERE expires_at > 1".to_owned());
        store.sweep_slots().and_then(|()| store.prune()).unwrap();
        for table in
            ["{jobs}", "{keys}", "{nudges}", "{slots}", "{steps}", "{messages}", "{signal_keys}", "{results}"]
        {
            assert_eq!(self.count(format!("SELECT COUNT(*) FROM {table}")), 0, "rows are left in {table}");
        }
    }

    fn count(&self, query: String) -> i64 {
        let count = self.stores[0]
            .call(Caller::Client, Access::Read, move |conn| conn.row(conn.sql(&query, []), |row| row.int(0)));
        count.unwrap()
    }
}
