//! Looks for a promoted standby among the URL's other hosts.
//!
//! A primary that is cut off from its cluster may go on taking connections, or fall silent without closing them. Nothing on
//! those connections would then show that another server has taken over.

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, Sender};

use crate::config::DatabaseKind;
use crate::error::{Error, Result};
use crate::store::conn::backend::Backend;
use crate::store::conn::endpoint::Endpoint;

/// Each look is a short connection to the host.
const INTERVAL: Duration = Duration::from_millis(1500);
/// How long a start waits for the first looks, so that it does not begin to write to a former primary.
const FIRST_LOOK: Duration = Duration::from_secs(1);

/// Its threads end once it is dropped.
pub(super) struct FailoverWatch {
    _running: Sender<()>,
}

impl FailoverWatch {
    /// Each host has a thread, so that a silent one delays no look at another.
    pub fn start(backend: &'static dyn Backend, endpoint: &Arc<Endpoint>) -> Result<Self> {
        let ((running, stop), (looking, looked)) =
            (crossbeam_channel::bounded(0), crossbeam_channel::bounded::<()>(0));
        let hosts = endpoint
            .server()
            .filter(|url| url.kind == DatabaseKind::Postgres)
            .map(|url| &url.hosts)
            .filter(|hosts| hosts.len() > 1);
        for (place, host) in hosts.into_iter().flatten().cloned().enumerate() {
            // The hosts before the current one have just been tried.
            let first_look = (place > endpoint.current_host()).then(|| looking.clone());
            let (endpoint, stop) = (endpoint.clone(), stop.clone());
            let watch = move || {
                let look =
                    || backend.primary_at(&endpoint, &host).inspect(|&found| endpoint.follow(place, found));
                first_look.into_iter().for_each(|_looking| _ = look());
                while stop.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    if place != endpoint.current_host() {
                        look();
                    }
                }
            };
            std::thread::Builder::new()
                .name("fusee-failover".to_owned())
                .spawn(watch)
                .map_err(Error::thread)?;
        }
        drop(looking);
        let _ = looked.recv_timeout(FIRST_LOOK);
        Ok(Self { _running: running })
    }
}
