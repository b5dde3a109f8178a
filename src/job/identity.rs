//! What a job stands for. Where its id does not say, that is kept in the job's metadata, which each claim reads anyway.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{JobId, read_metadata};

const NAME: &str = "fusee.identity";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The job that this is about. Hooks may copy metadata to other jobs, which must not share its idempotency key.
    pub job: JobId,
    /// The timer whose firing it stands for, the enqueue that has replaced its payload, or else the job itself.
    pub origin: JobId,
    /// The time of that firing.
    pub scheduled_at: Option<DateTime<Utc>>,
}

impl Identity {
    /// That of a job which stands for nothing else.
    pub fn own(job: JobId) -> Self {
        Self { job, origin: job, scheduled_at: None }
    }

    pub fn of(job: JobId, metadata: Option<&str>) -> Self {
        let stored =
            read_metadata(metadata).get(NAME).and_then(|json| serde_json::from_str::<Self>(json).ok());
        stored.filter(|identity| identity.job == job).unwrap_or(Self::own(job))
    }

    pub fn idempotency_key(&self) -> Uuid {
        let origin = self.origin.into();
        self.scheduled_at
            .map_or(origin, |time| Uuid::new_v5(&origin, time.timestamp_micros().to_string().as_bytes()))
    }

    /// The metadata column with this added.
    pub fn add_to(&self, metadata: Option<&str>) -> String {
        let mut metadata = read_metadata(metadata);
        metadata.insert(NAME.to_owned(), serde_json::to_string(self).expect("plain data"));
        serde_json::to_string(&metadata).expect("strings")
    }
}
