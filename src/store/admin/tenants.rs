//! Counts tenants' jobs, and edits their settings.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use diesel::QueryResult;

use crate::error::Result;
use crate::job::{QueueName, TenantName, TenantSettings};
use crate::model::{Count, Counts, State, TenantInfo};
use crate::store::admin::counts;
use crate::store::conn::Conn;
use crate::store::handle::{Store, Via};
use crate::store::pool::{Access, Caller};
use crate::store::rows::{lanes, locks, read, tenants};
use crate::store::sql::{list, values};

/// How many of one tenant's rows are counted in each state.
const MOST_COUNTED: u64 = 100_000;

impl Store {
    pub fn tenants(&self, limit: usize) -> Result<Vec<TenantInfo>> {
        self.call(Caller::Client, Access::Read, move |conn| {
            let mut counts = count_all(conn)?;
            let mut busiest: Vec<_> = counts.iter().collect();
            busiest.sort_by_key(|&(name, jobs)| (Reverse((jobs.ready, jobs.total())), name));
            let mut names: Vec<_> = busiest.into_iter().take(limit).map(|(name, _)| name.clone()).collect();
            let mut settings = tenants::settings(conn, &Vec::from_iter(&names))?;
            let others = conn
                .sql(tenants::SETTINGS, [])
                .push(" ORDER BY is_stopped DESC, name LIMIT ?", values![limit]);
            for (name, set) in conn.rows(others, tenants::read_settings)? {
                names.extend(settings.insert(name.clone(), set).is_none().then_some(name));
            }
            let mut in_flight = count_in_flight(conn)?;
            let describe = |name| TenantInfo {
                in_flight: in_flight.remove(&name).unwrap_or_default(),
                jobs: counts.remove(&name).unwrap_or_default(),
                settings: settings.remove(&name).unwrap_or_default(),
                name,
            };
            Ok(names.into_iter().map(describe).collect())
        })
    }

    pub fn tenant(&self, name: TenantName) -> Result<TenantInfo> {
        self.read(&mut Via::Engine, move |conn| {
            let (jobs, settings) = (count_one(conn, &name)?, tenants::settings_of(conn, &name)?);
            let in_flight = count_in_flight(conn)?.remove(&name).unwrap_or_default();
            Ok(TenantInfo { name: name.clone(), jobs, in_flight, settings })
        })
    }

    /// A tenant may have no row to lock, so edits take turns under the schema's lock.
    pub fn edit_tenant(
        &self,
        name: TenantName,
        edit: impl Fn(&mut TenantSettings) + Send + 'static,
    ) -> Result<()> {
        self.call(Caller::Client, Access::Write, move |conn| {
            locks::exclusively(conn, |conn| {
                let mut settings = tenants::settings_of(conn, &name)?;
                edit(&mut settings);
                tenants::save(conn, &name, &settings)
            })
        })
    }
}

fn count_in_flight(conn: &mut Conn<'_>) -> QueryResult<HashMap<TenantName, BTreeMap<QueueName, u64>>> {
    let sql = "SELECT j.tenant, s.queue, j.locked_until
        FROM {slots} s LEFT JOIN {jobs} j ON j.id = s.job_id AND j.queue = s.queue";
    let (now, mut counts) = (conn.now()?, HashMap::<_, BTreeMap<_, _>>::new());
    conn.rows(conn.sql(sql, []), |row| {
        if let Some(tenant) = read::tenant(row, 0)
            && row.time(2)? > now
        {
            *counts.entry(tenant).or_default().entry(QueueName::stored(row.text(1))).or_default() += 1;
        }
        Ok(())
    })?;
    Ok(counts)
}

/// Counts one by one in a small table, and from a sample in a large one.
fn count_all(conn: &mut Conn<'_>) -> QueryResult<HashMap<TenantName, Counts>> {
    let (now, mut counts) = (conn.now()?, HashMap::<_, Counts>::new());
    let sample = counts::sample(conn, now)?;
    if sample.is_of_large_table() {
        for ((name, state), jobs) in sample.by_tenant {
            counts.entry(name).or_default().add(state, Count::About(jobs as u64), None);
        }
        counts.retain(|_, jobs| jobs.total() > 0);
        return Ok(counts);
    }
    let states = list(State::UNFINISHED.map(|state| state as i64));
    let sql = read::push_visible_state(conn.sql("SELECT tenant, ", []), now).push(
        &format!(
            ", COUNT(*), MIN(due_at) FROM {{jobs}} {{by_tenant}} WHERE tenant IS NOT NULL AND state IN ({states}) GROUP BY 1, 2"
        ),
        [],
    );
    conn.rows(sql, |row| {
        let (jobs, first_due) = (Count::Exactly(row.int(2)?.cast_unsigned()), row.time(3)?.to_utc());
        counts.entry(TenantName::stored(row.text(0))).or_default().add(
            read::visible_state(row, 1)?,
            jobs,
            Some(first_due),
        );
        Ok(())
    })?;
    Ok(counts)
}

fn count_one(conn: &mut Conn<'_>, tenant: &TenantName) -> QueryResult<Counts> {
    let (now, mut counts) = (conn.now()?, Counts::default());
    for state in State::UNFINISHED {
        let mut left = MOST_COUNTED;
        for part in lanes::parts(conn, &[state], |_| true)? {
            let select = read::push_visible_state(conn.sql("SELECT ", []), now)
                .push(", COUNT(*), MIN(due_at) FROM (SELECT state, due_at, locked_until", []);
            let sql = part
                .narrow_to(select, Some(tenant))
                .push(" ORDER BY due_at, seq LIMIT ?) front GROUP BY 1", values![left as i64]);
            let seen = conn.rows(sql, |row| {
                Ok((read::visible_state(row, 0)?, row.int(1)?.cast_unsigned(), row.time(2)?))
            })?;
            left -= seen.iter().map(|(_, jobs, _)| jobs).sum::<u64>();
            for (visible, jobs, first_due) in seen {
                let count = if left > 0 { Count::Exactly(jobs) } else { Count::AtLeast(jobs) };
                counts.add(visible, count, Some(first_due.to_utc()));
            }
        }
    }
    Ok(counts)
}
