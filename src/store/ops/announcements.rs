//! Wake-ups between instances, where the database can carry them, and a cheap look for new work where it cannot.

use crate::error::Result;
use crate::job::JobId;
use crate::model::WakeTopic;
use crate::store::handle::Store;
use crate::store::pool::{Access, Caller};

impl Store {
    pub fn has_announcements(&self) -> bool {
        self.backend.channel().is_some()
    }

    /// Tells the other instances that there are new jobs of a kind, where the database can.
    pub fn announce(&self, kind: WakeTopic) -> Result<()> {
        let Some(channel) = self.backend.channel() else { return Ok(()) };
        let message = format!("{} {}", kind.name(), self.instance());
        self.call(Caller::Client, Access::Write, move |conn| channel.send(conn, &message))
    }

    pub fn arrivals(&self) -> Result<Arrivals> {
        self.call(Caller::Engine, Access::Read, |conn| {
            let look = "SELECT (SELECT id FROM {jobs} {by_key} ORDER BY seq DESC LIMIT 1), (SELECT MAX(seq) FROM {inbox}),
                CASE WHEN (SELECT MIN(due_at) FROM {nudges}) <= {now} THEN 1 ELSE 0 END";
            conn.row(conn.sql(look, []), |row| {
                Ok(Arrivals { newest_job: JobId(row.id(0)?), has_inbox_rows: row.int(1)? > 0, has_due_rechecks: row.int(2)? > 0 })
            })
        })
    }

    /// Passes on others' announcements, and `None` now and then, until `hear` returns false or nothing can be heard.
    pub fn listen(&self, hear: &mut dyn FnMut(Option<WakeTopic>) -> bool) -> Result<()> {
        let Some(channel) = self.backend.channel() else { return Ok(()) };
        let own = self.instance().to_string();
        self.connections.listen(channel, &mut |message| {
            let message = message.filter(|message| !message.ends_with(&own));
            hear(
                message.and_then(|message| {
                    WakeTopic::ALL.into_iter().find(|kind| message.starts_with(kind.name()))
                }),
            )
        })
    }
}

/// What a glance at the tables shows of work that other processes may have added.
pub(crate) struct Arrivals {
    /// The id of the last row. The sequence number would not do, because SQLite uses that again once its row is gone.
    pub newest_job: JobId,
    pub has_inbox_rows: bool,
    pub has_due_rechecks: bool,
}
