//! A signal on its way to a workflow.

use serde::Serialize;

use super::{JobId, JobKey, checked_name, payload};
use crate::error::Result;

/// A named message for a workflow, which receives it with [`Workflow::signal`](crate::Workflow::signal).
///
/// A bad name, payload or key is reported by the call that sends the signal.
#[derive(Clone, Debug)]
#[must_use]
pub struct Signal(pub(crate) Result<ValidSignal>);

#[derive(Clone, Debug)]
pub(crate) struct ValidSignal {
    pub name: String,
    pub payload: String,
    pub key: Option<JobKey>,
}

impl Signal {
    /// A signal with this payload, within the limits of a job's payload.
    pub fn new(name: impl AsRef<str>, payload: impl Serialize) -> Self {
        Self::with_payload(name.as_ref(), payload::encode(&payload))
    }

    /// A signal whose payload is this JSON text.
    pub fn from_json(name: impl AsRef<str>, json: impl Into<String>) -> Self {
        let json = json.into();
        Self::with_payload(name.as_ref(), payload::check(&json).map(|()| json))
    }

    fn with_payload(name: &str, payload: Result<String>) -> Self {
        let name = checked_name("signal name", name.to_owned());
        Self(name.and_then(|name| Ok(ValidSignal { name, payload: payload?, key: None })))
    }

    /// Drops the signal if its workflow has been sent one with this key before, so that a sender can safely try again.
    pub fn once(self, key: impl AsRef<str>) -> Self {
        Self(self.0.and_then(|signal| Ok(ValidSignal { key: Some(key.as_ref().parse()?), ..signal })))
    }
}

/// The workflow that a signal is for: its [`JobId`], or the [unique key](crate::NewJob::unique) that it holds.
#[derive(Clone, Debug)]
pub struct Recipient(pub(crate) Result<Address>);

#[derive(Clone, Debug)]
pub(crate) enum Address {
    Id(JobId),
    UniqueKey(JobKey),
}

impl Recipient {
    /// The workflow that holds this unique key.
    pub fn unique(key: impl AsRef<str>) -> Self {
        Self(key.as_ref().parse().map(Address::UniqueKey))
    }
}

impl From<JobId> for Recipient {
    fn from(id: JobId) -> Self {
        Self(Ok(Address::Id(id)))
    }
}
