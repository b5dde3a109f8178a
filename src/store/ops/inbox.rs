//! Turns the rows that plain SQL has put in the inbox into jobs.
//!
//! Its columns are a promise to other programs, which leaves those of the jobs table free to change.

use diesel::QueryResult;

use crate::error::{Error, Result};
use crate::job::{JobType, Metadata, NewJob, ValidJob};
use crate::model::Event;
use crate::store::conn::Conn;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};
use crate::store::rows::jobs::Locking;
use crate::store::rows::locks::Lock;
use crate::store::rows::{jobs, locks};
use crate::store::rules::{apply, arrival};
use crate::store::sql::fault::Fault;
use crate::store::sql::{Row, list, values};

const ROWS_PER_ROUND: usize = 900;
const BYTES_PER_ROUND: i64 = 16 << 20;
/// The job type that a refused row gets if its own is not a valid name.
const NO_TYPE: &str = "invalid";

/// Gives a job the option in one column.
type Apply = fn(NewJob, String) -> Result<NewJob>;

/// One pass through the inbox, from its oldest row to its newest.
///
/// Rows are taken in batches. A batch that fails is halved until the row at fault is alone, and the pass goes on
/// behind that row, so a row holds up only itself. The next pass tries it again.
pub(crate) struct InboxPass {
    after: i64,
    batch_size: usize,
    /// Why a row was left behind, unless it only waits for a unique key.
    error: Option<Error>,
}

impl Default for InboxPass {
    fn default() -> Self {
        Self { after: i64::MIN, batch_size: ROWS_PER_ROUND, error: None }
    }
}

impl Store {
    /// Takes the next batch in, and says whether the pass goes on. It ends with an error if it had to leave a row.
    pub fn take_from_inbox(&self, pass: &mut InboxPass) -> Result<bool> {
        let InboxPass { after, batch_size, .. } = *pass;
        // A batch's error is returned as a value, so this cannot be `Store::call`. That repeats its work inside a transaction,
        // which would commit the deletion of the rows without their jobs.
        let (seqs, taken) =
            self.connections.call(Caller::Client, Access::Write, self.connections.timeout, move |conn| {
                let mut seqs = Vec::new();
                let taken = conn.retrying(|conn| {
                    conn.transaction(|conn| {
                        seqs = next_batch(conn, after, batch_size)?;
                        take(conn, &seqs)
                    })
                });
                match taken {
                    Err(error) if seqs.is_empty() || !Fault::of(&error).is_about_a_row() => Err(error.into()),
                    taken => Ok((seqs, taken)),
                }
            })?;
        match (&seqs[..], taken) {
            ([], _) => return pass.error.take().map_or(Ok(false), Err),
            (_, Ok(())) => pass.batch_size = (2 * batch_size).min(ROWS_PER_ROUND),
            (&[only], Err(error)) => {
                pass.after = only;
                if Fault::of(&error) == Fault::Refused {
                    pass.error =
                        Some(Error::Conflict(format!("the row with seq {only} stays in the inbox: {error}")));
                }
            }
            (_, Err(_)) => pass.batch_size = seqs.len() / 2,
        }
        Ok(true)
    }
}

/// The next rows to take. It is empty while another instance reads the inbox, because two at once would mix up the
/// jobs' order.
fn next_batch(conn: &mut Conn<'_>, after: i64, most: usize) -> QueryResult<Vec<i64>> {
    if !locks::try_hold(conn, Lock::Inbox)? {
        return Ok(Vec::new());
    }
    let sizes = "SELECT seq, octet_length(payload) FROM {inbox} WHERE seq > ? ORDER BY seq LIMIT ?";
    let rows = conn.rows(conn.sql(sizes, values![after, most]), |row| Ok((row.int(0)?, row.int(1)?)))?;
    let mut bytes = 0;
    let fitting = |(seq, size)| (bytes < BYTES_PER_ROUND).then_some(seq).inspect(|_| bytes += size);
    Ok(rows.into_iter().map_while(fitting).collect())
}

fn take(conn: &mut Conn<'_>, seqs: &[i64]) -> QueryResult<()> {
    if seqs.is_empty() {
        return Ok(());
    }
    let those = format!("priority IS NOT NULL AND seq IN ({})", list(seqs.iter().copied()));
    let select = "SELECT {raw}job_type{/raw}, {raw}payload{/raw}, {raw}queue{/raw}, priority,
        CAST(due_at * 1000000 AS {integer}), {raw}retry{/raw}, {raw}exclusive_key{/raw}, {raw}unique_key{/raw},
        {raw}business_key{/raw}, {raw}metadata{/raw}, {raw}tenant{/raw} FROM {inbox} WHERE ";
    let rows = conn.rows(conn.sql(select, []).push_varying(&those, []).push(" ORDER BY seq", []), read)?;
    conn.execute(conn.delete_from("{inbox}", "{by_key}").push_varying(&those, []))?;
    let (jobs, refusals): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
    arrival::enqueue_at_once(conn, &jobs)?;
    for (job, refusal) in jobs.iter().zip(refusals).filter_map(|(job, refusal)| Some((job, refusal?))) {
        log::error!("job {} ({}) from the inbox is a dead letter: {refusal}", job.id, job.job_type);
        let reason = format!("its row in the inbox was refused: {refusal}");
        let row = jobs::by_id(conn, job.id, Locking::None)?;
        apply::to_all(conn, row.as_slice(), Event::Doomed(&reason))?;
    }
    Ok(())
}

/// Reads one row as a job. The program that wrote a bad row cannot be told, so that row becomes a dead letter with
/// those of its options that are valid, and the error is returned beside it.
fn read(row: &dyn Row) -> QueryResult<(ValidJob, Option<Error>)> {
    let options: [(usize, Apply); 7] = [
        (2, |job, queue| Ok(job.queue(queue))),
        (5, |job, policy| Ok(job.retry(policy.parse()?))),
        (6, |job, key| Ok(job.exclusive(key))),
        (8, |job, key| Ok(job.business_key(key))),
        (9, with_metadata),
        (10, |job, tenant| Ok(job.tenant(tenant))),
        (7, |job, key| Ok(job.unique(key))),
    ];
    let is_garbled =
        [0, 1].into_iter().chain(options.map(|(column, _)| column)).any(|column| !row.is_utf8(column));
    let mut refusal = match is_garbled {
        true => Some(Error::Invalid("it holds text that is not UTF-8".to_owned())),
        false => NewJob::from_json(row.text(0), row.text(1)).check().err(),
    };
    let job_type = JobType::new(row.text(0)).map_or(NO_TYPE.to_owned(), |name| name.to_string());
    let mut job = NewJob::from_json(job_type, "{}").priority(row.int(3)? as i32);
    if row.int(4)? > 0 {
        job = job.at(row.time(4)?.to_utc());
    }
    for (column, apply) in options {
        // A dead letter holds no unique key.
        let Some(value) = row.optional_text(column).filter(|_| column != 7 || refusal.is_none()) else {
            continue;
        };
        match apply(job.clone(), value).and_then(|changed| changed.check().map(|()| changed)) {
            Ok(changed) => job = changed,
            Err(error) => refusal = refusal.or(Some(error)),
        }
    }
    Ok((ValidJob { payload: row.text(1), ..job.into_valid().expect("each step was checked") }, refusal))
}

fn with_metadata(job: NewJob, json: String) -> Result<NewJob> {
    let metadata: Metadata = serde_json::from_str(&json)
        .map_err(|error| Error::Invalid(format!("the metadata is not a JSON object of strings: {error}")))?;
    Ok(metadata.into_iter().fold(job, |job, (name, value)| job.metadata(name, value)))
}
