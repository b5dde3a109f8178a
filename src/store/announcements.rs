//! Wake-ups between instances, where the database can carry them.

use super::{Access, Caller, Kind, Store};
use crate::error::Result;

impl Store {
    pub fn has_announcements(&self) -> bool {
        self.dialect.channel().is_some()
    }

    /// Tells the other instances that there are new jobs of a kind, where the database can.
    pub fn announce(&self, kind: Kind) -> Result<()> {
        let Some(channel) = self.dialect.channel() else { return Ok(()) };
        let message = format!("{} {}", kind.name(), self.instance());
        self.call(Caller::Client, Access::Write, move |session| channel.send(session, &message))
    }

    /// Passes on others' announcements, and `None` now and then, until `hear` returns false or nothing can be heard.
    pub fn listen(&self, hear: &mut dyn FnMut(Option<Kind>) -> bool) -> Result<()> {
        let Some(channel) = self.dialect.channel() else { return Ok(()) };
        let own = self.instance().to_string();
        self.connections.listen(channel, &mut |message| {
            let message = message.filter(|message| !message.ends_with(&own));
            hear(
                message
                    .and_then(|message| Kind::ALL.into_iter().find(|kind| message.starts_with(kind.name()))),
            )
        })
    }
}
