//! What is stored about tenants: operators' settings, and the latest admissions of those that have a rate.

use std::collections::HashMap;

use diesel::QueryResult;
use diesel::result::Error::DeserializationError;

use crate::job::{QueueName, TenantName, TenantSettings};
use crate::store::conn::Conn;
use crate::store::sql::{Row, values};
use crate::time::DbTime;

pub(crate) const SETTINGS: &str = "SELECT name, weight, is_stopped, limits FROM {tenants}";

pub(crate) fn read_settings(row: &dyn Row) -> QueryResult<(TenantName, TenantSettings)> {
    let limits = serde_json::from_str(&row.text(3)).map_err(|error| DeserializationError(error.into()))?;
    let settings = TenantSettings { weight: row.count(1)?.max(1), is_stopped: row.int(2)? != 0, limits };
    Ok((TenantName::stored(row.text(0)), settings))
}

/// The settings of those of these tenants that have any.
pub(crate) fn settings(
    conn: &mut Conn<'_>,
    tenants: &[&TenantName],
) -> QueryResult<HashMap<TenantName, TenantSettings>> {
    let names = serde_json::to_string(tenants).expect("strings");
    // The first test spares a look for each name while no tenant has settings.
    let sql = conn.sql(SETTINGS, []).push(
        " WHERE (SELECT MIN(t.name) FROM {tenants} t) IS NOT NULL AND name IN (SELECT {listed_name} FROM {listed_names})",
        values![names.as_str()],
    );
    Ok(conn.rows(sql, read_settings)?.into_iter().collect())
}

pub(crate) fn settings_of(conn: &mut Conn<'_>, tenant: &TenantName) -> QueryResult<TenantSettings> {
    Ok(settings(conn, &[tenant])?.into_values().next().unwrap_or_default())
}

/// Replaces a tenant's settings. It must not run beside another change to them.
pub(crate) fn save(conn: &mut Conn<'_>, tenant: &TenantName, settings: &TenantSettings) -> QueryResult<()> {
    conn.execute(conn.sql("DELETE FROM {tenants} WHERE name = ?", values![tenant.as_str()]))?;
    let limits = serde_json::to_string(&settings.limits).expect("plain data");
    let row = values![tenant.as_str(), settings.weight, i64::from(settings.is_stopped), limits.as_str()];
    let rows = (*settings != TenantSettings::default()).then_some(row).into_iter();
    conn.insert_rows("{tenants} (name, weight, is_stopped, limits)", "(?, ?, ?, ?)", rows, "")
}

/// When each of these tenants was last admitted to a queue, or zero if that no longer matters.
pub(crate) fn last_admitted(
    conn: &mut Conn<'_>,
    queue: &QueueName,
    tenants: &[&TenantName],
) -> QueryResult<HashMap<TenantName, DbTime>> {
    if tenants.is_empty() {
        return Ok(HashMap::new());
    }
    let names = serde_json::to_string(tenants).expect("strings");
    let select = "SELECT n.value, (SELECT MAX(a.admitted_at) FROM {admissions} a {by_key}
        WHERE a.queue = ? AND a.tenant = {listed_name}) FROM {listed_names}";
    let read = |row: &dyn Row| Ok((TenantName::stored(row.text(0)), row.time(1)?));
    Ok(conn.rows(conn.sql(select, values![queue.as_str(), names.as_str()]), read)?.into_iter().collect())
}

/// Stores tenants' admissions, each with its time and its expiry. The port's row must be held.
pub(crate) fn record_admissions(
    conn: &mut Conn<'_>,
    queue: &QueueName,
    admissions: &[(&TenantName, DbTime, DbTime)],
) -> QueryResult<()> {
    if admissions.is_empty() {
        return Ok(());
    }
    forget_admissions(conn, queue)?;
    let rows =
        admissions.iter().map(|&(tenant, at, expiry)| values![queue.as_str(), tenant.as_str(), at, expiry]);
    conn.insert_rows("{admissions} (queue, tenant, admitted_at, expires_at)", "(?, ?, ?, ?)", rows, "")
}

/// Deletes a queue's admissions that have expired. The port's row must be held.
pub(crate) fn forget_admissions(conn: &mut Conn<'_>, queue: &QueueName) -> QueryResult<()> {
    let delete = conn.delete_from("{admissions}", "{by_expiry}");
    conn.execute(delete.push("{uncovered} queue = ? AND expires_at < {now}", values![queue.as_str()]))
        .map(drop)
}
