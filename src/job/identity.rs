//! What a job stands for, where its id does not say. It is kept in the job's metadata, which each claim reads anyway.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{JobId, read_metadata};

const NAME: &str = "fusee.identity";

#[derive(Serialize, Deserialize)]
pub(crate) struct Identity {
    /// The job that this is about. Hooks may copy metadata to other jobs, which must not share its idempotency key.
    pub job: JobId,
    /// The timer whose dead firing it is, or the enqueue that has replaced its payload.
    pub origin: JobId,
    /// The time of that firing.
    pub scheduled_at: Option<DateTime<Utc>>,
}

impl Identity {
    pub fn of(job: JobId, metadata: Option<&str>) -> Option<Self> {
        let identity: Self = serde_json::from_str(read_metadata(metadata).get(NAME)?).ok()?;
        (identity.job == job).then_some(identity)
    }

    /// The metadata column with this added.
    pub fn add_to(&self, metadata: Option<&str>) -> String {
        let mut metadata = read_metadata(metadata);
        metadata.insert(NAME.to_owned(), serde_json::to_string(self).expect("plain data"));
        serde_json::to_string(&metadata).expect("strings")
    }
}
