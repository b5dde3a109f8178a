//! The ids and names that tell jobs, queues and instances apart.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::error::{Error, Result};

const MAX_NAME_BYTES: usize = 200;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub(crate) Uuid);

        impl $name {
            pub(crate) fn generate() -> Self {
                Self(Uuid::now_v7())
            }
        }

        impl From<Uuid> for $name {
            fn from(uuid: Uuid) -> Self {
                Self(uuid)
            }
        }

        impl From<$name> for Uuid {
            fn from(id: $name) -> Self {
                id.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let refuse = |_| Error::Invalid(format!("{text:?} is not {}, which is a UUID", $what));
                text.trim().parse().map(Self).map_err(refuse)
            }
        }
    };
}

macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        ///
        /// It has 1 to 200 bytes, no control character and no space at either end.
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(Cow<'static, str>);

        impl $name {
            pub(crate) fn new(name: impl Into<Cow<'static, str>>) -> Result<Self> {
                checked_name($what, name.into()).map(Self)
            }

            /// A name read back from the database, which is shown whatever it holds.
            #[allow(dead_code, reason = "some names are stored only inside JSON")]
            pub(crate) fn stored(name: String) -> Self {
                Self(name.into())
            }

            /// The name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::new(text.to_owned())
            }
        }

        impl TryFrom<String> for $name {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                Self::new(text)
            }
        }
    };
}

id! {
    /// A job's identity, a UUID v7. It stays the same through retries.
    JobId, "a job id"
}

impl JobId {
    /// The id as lists show it: the millisecond of its making, and its last six digits.
    /// [`Jobs::expand_id`](crate::Jobs::expand_id) finds the whole.
    pub fn short(self) -> String {
        let digits = self.0.simple().to_string();
        format!("{}-{}", &digits[..12], &digits[26..])
    }

    /// The first and the last id that can have this short form, if it is one.
    pub(crate) fn range_of_short(short: &str) -> Option<[Self; 2]> {
        let (millis, _) = short.split_once('-').filter(|(head, tail)| (head.len(), tail.len()) == (12, 6))?;
        let first = u128::from_str_radix(millis, 16).ok()? << 80;
        Some([first, first | u128::MAX >> 48].map(|bits| Self(Uuid::from_u128(bits))))
    }

    /// An id that comes after all that were made before this time's millisecond.
    pub(crate) fn first_at(time: chrono::DateTime<chrono::Utc>) -> Self {
        Self(Uuid::from_u128(
            u128::from(time.timestamp_millis().clamp(0, (1 << 48) - 1).cast_unsigned()) << 80,
        ))
    }
}

id! {
    /// The identity of one start of an engine.
    InstanceId, "an instance id"
}

impl InstanceId {
    /// The owner of an external worker's locks. Every instance makes the same id from the worker's name.
    #[cfg(feature = "api")]
    pub(crate) fn of_worker(name: &str) -> Self {
        Self(Uuid::new_v5(&Uuid::NAMESPACE_OID, name.as_bytes()))
    }

    /// An engine's id is made from the time, so the UUID's version tells the two apart.
    pub(crate) fn is_of_worker(self) -> bool {
        self.0.get_version() == Some(uuid::Version::Sha1)
    }
}

name! {
    /// The name that selects a job's handler.
    JobType, "job type"
}

name! {
    /// The name of the queue that a job is in.
    QueueName, "queue name"
}

name! {
    /// The name of a scheduled task.
    TaskName, "task name"
}

name! {
    /// The application's name for a replicated session.
    SessionName, "session name"
}

name! {
    /// An exclusive, unique or business key.
    JobKey, "key"
}

name! {
    /// The name of the customer, or other party, that a job is run for.
    TenantName, "tenant name"
}

name! {
    /// The name of a listener port.
    PortName, "port name"
}

name! {
    /// The name of a topic.
    TopicName, "topic name"
}

name! {
    /// The name of a subscription.
    SubscriptionName, "subscription name"
}

impl JobId {
    /// No job has it, and it sorts before all that do.
    pub(crate) const NONE: Self = Self(Uuid::nil());
}

impl QueueName {
    const SCHEDULER: &str = "scheduler:";

    /// The queue that a scheduler's rows are in.
    pub(crate) fn of_scheduler(name: &str) -> Self {
        Self::stored([Self::SCHEDULER, name].concat())
    }

    pub(crate) fn scheduler(&self) -> Option<&str> {
        self.0.strip_prefix(Self::SCHEDULER)
    }
}

impl TenantName {
    /// Stands for the jobs that name no tenant, which count as one. It sorts before every real name.
    pub(crate) const NONE: Self = Self(Cow::Borrowed(""));
}

impl Default for QueueName {
    fn default() -> Self {
        Self(Cow::Borrowed("default"))
    }
}

/// Holds any stored name to the rules that every database and terminal can live with.
pub(crate) fn checked_name<T: AsRef<str>>(what: &str, text: T) -> Result<T> {
    let name = text.as_ref();
    let cause = if name.is_empty() {
        "is empty".to_owned()
    } else if name.len() > MAX_NAME_BYTES {
        format!("has {} bytes; the limit is {MAX_NAME_BYTES}", name.len())
    } else if name.contains(char::is_control) {
        format!("{name:?} holds a control character")
    } else if name.trim().len() != name.len() {
        format!("{name:?} starts or ends with a space")
    } else {
        return Ok(text);
    };
    Err(Error::Invalid(format!("the {what} {cause}")))
}
