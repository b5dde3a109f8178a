//! Wake-ups between instances, where the database can carry them.

use crate::error::Result;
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
