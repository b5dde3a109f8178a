//! Ends the sessions of calls that were given up, so that they hold neither locks nor connections on the server.
//!
//! diesel cannot interrupt a call, so this takes a connection of its own. The limits keep one free for it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::error::Result;
use crate::store::conn::backend::SessionEnd;
use crate::store::conn::{Conn, Scope};
use crate::store::pool::checkout::Checkout;
use crate::store::pool::deadline_thread::DeadlineThreads;
use crate::store::pool::sources::Source;
use crate::store::sql::fault::Fault;

/// How soon the server is asked again whether a session has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// How often sessions that wait for a standby are looked at again. Each round takes a new connection.
const SPARED_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Canceller {
    source: Arc<dyn Source>,
    /// The time for one round, which includes connecting.
    limit: Duration,
    /// The calls to cancel, or `None` while no thread is cancelling. The references are weak, because a call that
    /// ends by itself drops its checkout and needs no cancelling.
    abandoned: Mutex<Option<Vec<Weak<Checkout>>>>,
}

impl Canceller {
    pub fn new(source: Arc<dyn Source>, limit: Duration) -> Self {
        Self { source, limit, abandoned: Mutex::default() }
    }

    pub fn cancel(self: &Arc<Self>, checkout: &Arc<Checkout>, scope: &Arc<Scope>) {
        checkout.abandon();
        let mut abandoned = self.abandoned.lock();
        if abandoned.is_none() {
            let (canceller, scope) = (Arc::downgrade(self), scope.clone());
            let thread = std::thread::Builder::new().name("fusee-cancel".to_owned());
            let run = move || while canceller.upgrade().is_some_and(|canceller| canceller.round(&scope)) {};
            if thread.spawn(run).is_err() {
                // The call's share of the connections is freed anyway. The call may never end, and enough such calls
                // would stop the engine for good.
                return checkout.release();
            }
        }
        abandoned.get_or_insert_default().push(Arc::downgrade(checkout));
    }

    /// False when no call is left, and the thread should end.
    fn round(&self, scope: &Arc<Scope>) -> bool {
        let calls = {
            let mut abandoned = self.abandoned.lock();
            let calls = abandoned.take().unwrap_or_default();
            let calls: Vec<_> = calls.into_iter().filter(|call| call.strong_count() > 0).collect();
            *abandoned = (!calls.is_empty()).then(Vec::new);
            calls
        };
        if calls.is_empty() {
            return false;
        }
        let (source, scope, limit, ending) = (self.source.clone(), scope.clone(), self.limit, calls.clone());
        let spared = DeadlineThreads::default().run(limit, move || {
            let mut spared = Vec::new();
            source.with_spare_connection(&scope, limit, &mut |conn| {
                for call in &ending {
                    spared.extend((!end_session(conn, call)?).then(|| call.clone()));
                }
                Ok(())
            })?;
            Ok(spared)
        });
        let pause = if spared.is_ok() { SPARED_INTERVAL } else { RETRY_INTERVAL };
        let left = spared
            .inspect_err(|error| log::debug!("calls that were given up cannot be cancelled yet: {error}"))
            .unwrap_or(calls);
        if !left.is_empty() {
            self.abandoned.lock().get_or_insert_default().extend(left);
            std::thread::sleep(pause);
        }
        true
    }
}

/// False if the session must be left alone for now.
///
/// A call with no mark is still connecting. The server has just answered a newer connection, so that one is lost.
fn end_session(conn: &mut Conn<'_>, call: &Weak<Checkout>) -> Result<bool> {
    while let Some(mark) = call.upgrade().and_then(|checkout| checkout.mark.lock().clone()) {
        match conn.backend.end_session(conn, &mark) {
            Ok(SessionEnd::Ending) => std::thread::sleep(POLL_INTERVAL),
            Ok(SessionEnd::Gone) => break,
            Ok(SessionEnd::AwaitsStandby) => return Ok(false),
            Err(error) if Fault::of(&error) == Fault::Refused => {
                log::warn!("the server refuses to end the session of a call that was given up: {error}");
                break;
            }
            Err(error) => return Err(error.into()),
        }
    }
    call.upgrade().inspect(|checkout| checkout.release());
    Ok(true)
}
