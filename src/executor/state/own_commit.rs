//! An async handler or step that completes itself, in a transaction which the application begins and commits.
//!
//! The engine cannot see that commit. So it notes here how far the write has come, and afterwards asks the database.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::model::{LockToken, WakeHints, Write};
use crate::store::{AsAsyncConnection, Store};

/// Makes the write that completes the job or the step with a value.
type Prepare = Box<dyn FnOnce(Arc<str>) -> Write + Send>;

pub(crate) struct OwnCommit {
    store: Arc<Store>,
    token: LockToken,
    stage: Mutex<Stage>,
}

enum Stage {
    Unused(Prepare),
    Used(OwnWrite),
    /// The attempt is over, and the engine decides its outcome.
    Closed,
}

/// What has become of the write.
pub(crate) enum OwnWrite {
    /// It is under way, or its call was dropped.
    Begun,
    /// The database has failed it, and the transaction's work is rolled back.
    Failed(Write),
    /// The lock is lost, the job is cancelled, or its row stays held. The transaction's work is rolled back.
    Refused,
    /// It takes effect if the transaction commits, and holds the job's row until that ends.
    Made(Write, WakeHints),
}

impl OwnCommit {
    /// The error of a handler that returns `Ok` after its transaction has been rolled back.
    pub const NOT_COMMITTED: &str = "it returned Ok, but the transaction that completes it was not committed";

    /// `None` in a build without an async driver, where nothing could use it.
    pub fn new(
        store: &Arc<Store>,
        token: LockToken,
        prepare: impl FnOnce(Arc<str>) -> Write + Send + 'static,
    ) -> Option<Arc<Self>> {
        cfg!(any(feature = "sqlx", feature = "tokio-postgres", feature = "diesel-async")).then(|| {
            Self { store: store.clone(), token, stage: Stage::Unused(Box::new(prepare)).into() }.into()
        })
    }

    /// Makes the write, and says whether the fence has let it through.
    pub async fn write(&self, connection: &mut dyn AsAsyncConnection, value: Arc<str>) -> Result<bool> {
        let write = self.begin()?(value);
        let (store, token, sent) = (self.store.clone(), self.token, write.clone());
        let result = self.store.relay(connection, move |it| store.write_on(it, token, sent)).await;
        let mut stage = self.stage.lock();
        // A task that has outlived its attempt must not commit, because the next attempt may have begun.
        let Stage::Used(own_write) = &mut *stage else { return Ok(false) };
        *own_write = match result {
            Ok(Some(wake_hints)) => OwnWrite::Made(write, wake_hints),
            Ok(None) => OwnWrite::Refused,
            Err(_) => OwnWrite::Failed(write),
        };
        result.map(|wake_hints| wake_hints.is_some())
    }

    fn begin(&self) -> Result<Prepare> {
        let mut stage = self.stage.lock();
        let cause = match std::mem::replace(&mut *stage, Stage::Used(OwnWrite::Begun)) {
            Stage::Unused(prepare) => return Ok(prepare),
            other => {
                *stage = other;
                if matches!(*stage, Stage::Closed) {
                    "this attempt is over"
                } else {
                    "an attempt has one try"
                }
            }
        };
        Err(Error::Conflict(format!("it cannot be completed in this transaction, because {cause}")))
    }

    /// Ends the attempt, and returns its write if it has tried one.
    pub fn close(&self) -> Option<OwnWrite> {
        match std::mem::replace(&mut *self.stage.lock(), Stage::Closed) {
            Stage::Used(own_write) => Some(own_write),
            Stage::Unused(_) | Stage::Closed => None,
        }
    }
}
