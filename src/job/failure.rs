//! The errors that a job keeps, and how they are stored.
//!
//! They share one text column, newest first, so that the database can add one and cut the oldest off the end
//! without the engine reading any. An entry is a record separator, the attempt, the time and the message.

use chrono::{DateTime, SecondsFormat, Utc};
use serde::Serialize;

const SEPARATOR: char = '\u{1e}';
const MAX_MESSAGE_BYTES: usize = 64 << 10;
const LOGGED_BYTES: usize = 500;

/// One failed attempt of a job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// Which attempt it was, counted from 1.
    pub attempt: u32,
    /// When it ended, by the clock of the instance that ran it.
    pub at: DateTime<Utc>,
    /// The error with its causes, cut to 64 KiB.
    pub message: String,
}

impl Failure {
    /// The column's limit, in characters: room for one message of full length and as much again.
    pub(crate) const LOG_LENGTH: usize = 2 * MAX_MESSAGE_BYTES;

    pub(crate) fn new(attempt: u32, message: &str) -> Self {
        let cut = |text: &str| text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        // PostgreSQL refuses NUL, and a failure must always be recorded.
        let message = cut(&cut(message).replace(['\0', SEPARATOR], "\u{fffd}"));
        Self { attempt, at: Utc::now(), message }
    }

    /// As much of the message as goes into the log.
    pub(crate) fn excerpt(&self) -> &str {
        &self.message[..self.message.floor_char_boundary(LOGGED_BYTES)]
    }

    /// The line by which like errors are grouped.
    pub(crate) fn cause(&self) -> String {
        super::cause::of(&self.message)
    }

    pub(crate) fn to_entry(&self) -> String {
        let at = self.at.to_rfc3339_opts(SecondsFormat::Millis, true);
        format!("{SEPARATOR}{} {at} {}", self.attempt, self.message)
    }

    /// Oldest first. An entry that was cut before its message is left out.
    pub(crate) fn parse_log(log: &str) -> Vec<Self> {
        let parse = |entry: &str| {
            let (attempt, rest) = entry.split_once(' ')?;
            let (at, message) = rest.split_once(' ')?;
            Some(Self { attempt: attempt.parse().ok()?, at: at.parse().ok()?, message: message.to_owned() })
        };
        log.rsplit(SEPARATOR).filter_map(parse).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn any_messages_survive_in_order(messages in prop::collection::vec("(.|[\\x00\\x1e\\n ]){0,20}", 1..5)) {
            let failures: Vec<_> = (1..).zip(&messages).map(|(n, message)| Failure::new(n, message)).collect();
            let log: String = failures.iter().rev().map(Failure::to_entry).collect();
            let summary = |failures: Vec<Failure>| -> Vec<_> {
                failures.into_iter().map(|failure| (failure.attempt, failure.message)).collect()
            };
            prop_assert!(!log.contains('\0'));
            prop_assert_eq!(summary(Failure::parse_log(&log)), summary(failures));
        }
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        assert_eq!(Failure::new(1, &"€".repeat(100_000)).message.len(), MAX_MESSAGE_BYTES - 1);
    }
}
